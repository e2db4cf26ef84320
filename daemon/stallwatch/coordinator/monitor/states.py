"""The states that a job can be in, and the shorter list of words by which the API shows them."""

from enum import Enum


class State(Enum):
    """Where a job's monitor stands. Each value describes its state, for the debug log and for the manual."""

    WAITING_FOR_NODES = "The job is older than the coordinator, and some of its nodes have not reported yet."
    STARTING = "Some rank has not returned from init_process_group."
    PROGRESSING = "No rank has been kept waiting for longer than is usual in this job."
    SUSPECT = "A rank waits for long, the job is idle, a rank has failed, or half of a timeout has passed."
    CONFIRMING = "A verdict is due, and a detailed inspection is checking it."
    INCIDENT = "An incident is open, and the job has not moved on."
    SUSPENDED = "Every rank is stopped, for example by Ctrl-Z or by the scheduler."
    UNREACHABLE = "No agent reports any of the job's live ranks."
    ENDING = "Every rank has ended, and what they left is being checked once more."
    ENDED = "The job is over, or has been unreachable for ten minutes."


# The words on the right are public, and the API may use no others.
PUBLIC_WORDS = {
    State.WAITING_FOR_NODES: "starting",
    State.STARTING: "starting",
    State.PROGRESSING: "progressing",
    State.SUSPECT: "suspect",
    State.CONFIRMING: "suspect",
    State.INCIDENT: "incident",
    State.SUSPENDED: "suspended",
    State.UNREACHABLE: "suspect",
    State.ENDING: "progressing",
    State.ENDED: "progressing",
}
