"""What each of doctor's checks returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. `fix` is shown only if it failed."""

    subject: str
    ok: bool
    detail: str
    fix: str = ""
