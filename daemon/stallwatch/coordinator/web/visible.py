"""What the caller of the present HTTP request may see. Handlers read the coordinator's lists only through this."""

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.incidents.record import IncidentRecord, WarningRecord
from stallwatch.wire.callers import CALLER


def visible_jobs(coordinator: Coordinator) -> list[JobMonitor]:
    """The latest attempt of each job."""
    caller = CALLER.get()
    return [monitor for monitor in coordinator.current() if caller.may_see(monitor.job.owner_uid)]


def visible_incidents(coordinator: Coordinator) -> list[IncidentRecord]:
    """Oldest first."""
    caller = CALLER.get()
    return [record for record in coordinator.incidents.repository.records.values() if caller.may_see(record.owner_uid)]


def may_see_incident(coordinator: Coordinator, name: str) -> bool:
    record = coordinator.incidents.repository.records.get(name)
    return CALLER.get().may_see(record.owner_uid if record else None)


def visible_warnings(coordinator: Coordinator) -> list[WarningRecord]:
    """Oldest first."""
    caller = CALLER.get()
    return [warning for warning in coordinator.warnings.recent if caller.may_see(warning.owner_uid)]
