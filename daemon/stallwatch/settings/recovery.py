"""The `recovery:` section of the settings."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field, field_validator

from stallwatch.model.recovery import Action
from stallwatch.model.vocabulary import Cause, Reason
from stallwatch.settings.types import ANY_CASE, Seconds

DEFAULT_GRACE_S = 5.0
_FAULTS = tuple(word.value for word in (*Cause, *Reason) if word is not Reason.UNKNOWN)


def _pair(text: str) -> tuple[str, str]:
    fault, equals, action = text.partition("=")
    if not equals:
        raise ValueError("expected pairs such as mismatch=retry,dataloader=stop")
    return fault, action


class RecoverySettings(BaseModel):
    """How the action of an incident is chosen, and how `on_incident: recover` carries it out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    window: ClassVar[float] = 86400.0  # seconds for which an incident counts towards max_retries and max_nodes

    actions: dict[Annotated[str, ANY_CASE], Annotated[Action, ANY_CASE]] = Field(
        default={},
        description="Your own action (`stop`, `retry` or `replace_node`) for a verdict's cause or reason, as in "
        "`{mismatch: retry, dataloader: stop}`, or `mismatch=retry,dataloader=stop` in a variable. A reason wins over "
        "a cause. `max_retries` and `max_nodes` still apply.",
    )
    delay: Seconds = Field(
        default=120.0,
        ge=0,
        description="Seconds that a job must stay idle after a verdict that is not proven, before it is ended. There "
        "is no such delay if `stall_after` is set.",
    )
    grace: Seconds = Field(
        default=DEFAULT_GRACE_S,
        gt=0,
        le=3600,
        description="Seconds between SIGTERM and SIGKILL, also for `abort`. torchrun itself allows at most 30.",
    )
    max_retries: int = Field(
        default=5, ge=0, le=1000, description="How often one job may be tried again in a row, within a day."
    )
    cool_down: Seconds = Field(
        default=30.0, ge=0, description="The least number of seconds between two retries of one job."
    )
    max_nodes: int = Field(
        default=3,
        ge=0,
        description="How many nodes may be taken out within a day, for all jobs together. Beyond that, "
        "`replace_node` becomes `retry`, so that an outage of the network or the storage cannot empty the cluster.",
    )
    command: str = Field(
        default="",
        description="A shell command that the coordinator runs once before it ends a job under `recover`. It gets the "
        "incident as JSON on standard input.",
    )
    command_timeout: Seconds = Field(
        default=30.0, gt=0, le=3600, description="Seconds after which `command` is killed, and counts as failed."
    )

    @field_validator("actions", mode="before")
    @classmethod
    def _read_pairs(cls, given: object) -> object:
        """A variable can hold only text."""
        return dict(_pair(each) for each in given.split(",")) if isinstance(given, str) else given

    @field_validator("actions")
    @classmethod
    def _check_faults(cls, actions: dict[str, Action]) -> dict[str, Action]:
        if unknown := actions.keys() - _FAULTS:
            raise ValueError(f"{min(unknown)[:60]!r} is not a cause or a reason; expected one of {', '.join(_FAULTS)}")
        return actions
