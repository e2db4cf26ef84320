"""The agent's side of the health checks: it validates probes' outputs, sends warnings, and serves the results."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwatch.agent.health.service import HealthChecks

__all__ = ["HealthChecks"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the validation worker, which lives in this package too, starts without aiohttp.
    if name == "HealthChecks":
        from stallwatch.agent.health.service import HealthChecks

        return HealthChecks
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
