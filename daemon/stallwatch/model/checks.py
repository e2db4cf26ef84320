"""The messages between the checks in a training process and the agent.

Each is a line of JSON inside an ExtensionMessage.
"""

from dataclasses import dataclass
from typing import Literal

from stallwatch.model.vocabulary import Word

TOPIC = "checks"
MAX_OUTPUT_BYTES = 128 * 1024
MAX_SCHEMA_BYTES = 48 * 1024
MAX_RECORDS_PER_NOTE = 512
RATE_WINDOW = 100  # a probe's failure rate is taken over this many of its latest results


def is_name(name: object) -> bool:
    """Whether a value may be the name of a check. The name becomes a label of metrics."""
    return isinstance(name, str) and 0 < len(name) <= 64 and name.isprintable()


class Result(Word):
    """How one run of a probe ended."""

    PASSED = "passed"
    TRUNCATED = "truncated"
    NOT_JSON = "not_json"
    NON_FINITE = "non_finite"
    SCHEMA = "schema"
    PROBE_ERROR = "probe_error"
    TIMEOUT = "timeout"
    TOO_LARGE = "too_large"


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of one run of a probe, with details if it failed."""

    result: Result
    path: str = ""  # such as $.items[2].confidence
    detail: str = ""  # quotes no value from the output
    excerpt: str = ""  # quotes the output, so a setting can withhold it


@dataclass(frozen=True, slots=True)
class ProbeState:
    """Tells the agent that a probe exists on this rank."""

    probe: str
    switched_off: str = ""  # why its timer has been switched off
    type: Literal["state"] = "state"


@dataclass(frozen=True, slots=True)
class ProbeRun:
    """The output of one run of a probe, for the agent to validate.

    It carries its schema, so that the agent need not remember earlier messages.
    """

    probe: str
    step: int
    seconds: float
    schema: str = ""
    output: str = ""
    failure: Outcome | None = None  # where there is no output to validate
    tolerated_failure_rate: float | None = None
    requests: tuple[int, ...] = ()  # the on-demand requests that it answers
    type: Literal["run"] = "run"


@dataclass(frozen=True, slots=True)
class ProbeRefusal:
    """Tells the agent why a requested run of a probe will not happen."""

    request: int
    reason: str
    type: Literal["refusal"] = "refusal"


@dataclass(frozen=True, slots=True)
class BadNumber:
    """A loss, gradient norm or loss scale that shows that training has gone wrong, such as NaN."""

    quantity: Literal["loss", "gradient norm", "loss scale"]
    step: int
    value: str
    type: Literal["number"] = "number"


@dataclass(frozen=True, slots=True)
class Breach:
    """A violation of a data contract."""

    subject: str  # the same for repeats of one problem
    message: str
    type: Literal["breach"] = "breach"


Record = ProbeState | ProbeRun | ProbeRefusal | BadNumber | Breach


@dataclass(frozen=True, slots=True)
class Request:
    """The agent's request to run a probe at the next step. With no name, it asks which probes exist."""

    probe: str = ""
    id: int = 0
