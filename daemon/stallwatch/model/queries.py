"""A user's request about live jobs, and who has sent it."""

from dataclasses import dataclass

from stallwatch.model.vocabulary import Word


@dataclass(frozen=True, slots=True)
class Caller:
    """Who has sent a request. The uid comes from the kernel, and is None where it is not known or needed."""

    uid: int | None = None
    sees_all: bool = False
    address: str = ""  # for the log, where the uid is not known

    def owns(self, owner_uid: float | None) -> bool:
        return owner_uid is not None and owner_uid == self.uid

    def may_see(self, owner_uid: float | None) -> bool:
        """Whatever has no known owner is shown only to those who see all."""
        return self.sees_all or self.owns(owner_uid)


class Subject(Word):
    """What a query asks for."""

    JOBS = "jobs"
    JOBS_WITH_RANKS = "jobs_with_ranks"
    JOB = "job"
    STACK = "stack"
    DUMP = "dump"
    PROFILE = "profile"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Query:
    """A request about live jobs. An agent without a coordinator of its own passes it on."""

    subject: Subject
    caller: Caller = Caller()
    job: str = ""  # a name or an id
    ranks: str = ""  # for a stack, such as '0,8-15'; empty means all
    force: bool = False  # for a dump
    id: int = 0
    seconds: float = 0.0  # for a profile; 0 leaves it to the coordinator


@dataclass(frozen=True, slots=True)
class QueryReply:
    """The reply to the query with the same id. On the wire, a long one is sent in pieces."""

    status: int = 0  # as in HTTP; 0 while more pieces follow
    body: bytes = b""  # JSON with status 200, and otherwise a message
    id: int = 0

    @classmethod
    def refusal(cls, status: int, message: str) -> "QueryReply":
        return cls(status, message.encode(errors="backslashreplace"))
