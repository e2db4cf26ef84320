"""The `checks:` section of the settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, model_validator

from stallwatch.settings.types import Location, Name, Number, Seconds


class Chat(BaseModel):
    """A request to an OpenAI-compatible chat completions route."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(description="The model's name on the server.")
    prompt: str = Field(description="The user message to send.")
    max_tokens: int = Field(default=256, gt=0, description="The maximum length of the answer, in tokens.")


class Endpoint(BaseModel):
    """An HTTP endpoint that the agent probes on a schedule."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: Name = Field(
        min_length=1,
        max_length=64,
        description="The probe's name in warnings and metrics. Each endpoint needs its own.",
    )
    url: HttpUrl = Field(
        description="The URL to request. The request is a POST if `body` or `openai` is set, and otherwise a GET. "
        "Redirects are not followed."
    )
    json_schema: dict[str, Any] | Location = Field(
        alias="schema",
        description="The JSON Schema that the answer must match, written as a mapping or given as the path of a file.",
    )
    every_seconds: Seconds = Field(default=60.0, gt=0, description="Seconds to wait between two requests.")
    timeout_seconds: Seconds = Field(default=30.0, gt=0, description="Seconds that one request may take.")
    startup_seconds: Seconds = Field(
        default=300.0,
        ge=0,
        description="Seconds that the server may take to start. Until it first answers, a refused connection, a "
        "timeout or status 502 or 503 within this time is not a failure.",
    )
    body: dict[str, Any] | None = Field(
        default=None, description="The JSON to send. With `openai`, these fields are added to the chat request."
    )
    openai: Chat | None = Field(
        default=None,
        description="Treat `url` as an OpenAI-compatible chat completions route, and validate the text of the first "
        "choice.",
    )
    token_env: str | None = Field(
        default=None,
        description="The name of a variable in the agent's environment that holds a bearer token for the request.",
    )
    job: Name | None = Field(
        default=None,
        description="A job's name or id. The endpoint is then probed only while that job has a rank on the node, and "
        "the results count for that job. If unset, the endpoint is always probed, and its results use the probe's "
        "name as the job's name.",
    )


class CheckSettings(BaseModel):
    """How the agent validates and reports the health checks of the jobs on its node."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    excerpts: bool = Field(
        default=True,
        description="When a probe fails, quote a short part of its output, or of the exception's message. The JSON "
        "path of the failure, including its keys, is shown either way.",
    )
    tolerated_failure_rate: Number = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of a probe's latest 100 results on the node that may fail without a warning. A `Probe` "
        "can override it with its argument of the same name.",
    )
    repeat_after_seconds: Seconds = Field(
        default=300.0,
        gt=0,
        description="Seconds for which repeats of a warning, from any rank of the job, are only counted. The next "
        "repeat after that is reported with the count. A job also counts as unhealthy for this long after "
        "a non-finite number or a bad batch.",
    )
    validation_seconds: Seconds = Field(
        default=5.0, gt=0, le=60, description="Seconds of CPU time that validating one output may take."
    )
    endpoints: tuple[Endpoint, ...] = Field(
        default=(),
        max_length=32,
        description="HTTP endpoints that the agent probes on a schedule, such as an inference server. A job cannot "
        "add one.",
    )

    @model_validator(mode="after")
    def _names_are_distinct(self) -> "CheckSettings":
        names = [endpoint.name for endpoint in self.endpoints]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two endpoints are named {repeated[0]!r}")
        return self
