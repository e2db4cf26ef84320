"""The base of the listeners that announce things as text."""

from stallwatch.coordinator.notify.listener import Listener
from stallwatch.incidents.record import ActionRecord, IncidentRecord, WarningRecord
from stallwatch.model.recovery import ENDS_RANKS, Outcome
from stallwatch.report import terminal


class TextListener(Listener):
    """Turns each event into a message. A subclass says where the messages go."""

    def tell(self, job_id: str | None, text: str, key: str = "") -> None:
        """`key` is given for a message that a later coordinator may tell again."""
        raise NotImplementedError

    def on_incident(self, record: IncidentRecord) -> None:
        text = terminal.revision_text(record) if record.revisions else terminal.verdict_text(record)
        self.tell(record.job_id, text, f"{record.id}-verdict-{len(record.revisions)}")

    def on_saved(self, record: IncidentRecord, folder: str, problem: str) -> None:
        self.tell(record.job_id, f"stallwatch: {terminal.evidence_text(record, folder, problem).lstrip()}")

    def on_action(self, record: IncidentRecord, action: ActionRecord) -> None:
        # The end of the ranks is announced before it happens. The steps that lead to it matter once they are done.
        if action.outcome is not (Outcome.DONE if action.action in ENDS_RANKS else Outcome.STARTED):
            key = f"{record.id}-started" if action.outcome is Outcome.STARTED else ""
            self.tell(record.job_id, terminal.action_text(record, action), key)

    def on_resolved(self, record: IncidentRecord) -> None:
        self.tell(record.job_id, terminal.resolved_text(record))

    def on_warning(self, warning: WarningRecord) -> None:
        self.tell(warning.job_id, terminal.warning_text(warning.kind.value, warning.job or "", warning.message))
