"""The tool `list_jobs`: asks the running agents and coordinators for their jobs.

The address comes from the user's settings. A tool call cannot choose it.
"""

from pydantic import BaseModel, ConfigDict, ValidationError

from stallwatch.mcp.folders import Refused
from stallwatch.model.incident import Document
from stallwatch.service.client import NOT_STALLWATCH, Rejected, Unreachable, ask_all
from stallwatch.settings.schema import Settings


class _Job(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: str
    name: str
    ranks: list[Document] = []


class _Answer(BaseModel):
    jobs: list[_Job]


def live_jobs(settings: Settings, wanted: str | None) -> dict[str, list[Document]]:
    """Every running job, or the job called `wanted` together with its ranks."""
    try:
        answers = ask_all(settings, "GET", "/api/jobs" if wanted else "/api/jobs?ranks=0")
        jobs = [job for answer in answers for job in _Answer.model_validate(answer).jobs]
    except (Rejected, Unreachable) as error:
        raise Refused(f"{error}\nlist_incidents shows past incidents even when stallwatch is not running.") from None
    except ValidationError:
        raise Refused(NOT_STALLWATCH) from None
    if not wanted:
        return {"jobs": [job.model_dump(exclude={"ranks"}) for job in jobs]}
    found = [job for job in jobs if job.id == wanted] or [job for job in jobs if job.name == wanted]
    if len({job.id for job in found}) != 1:
        raise Refused(f"{len(found) or 'no'} live jobs are called {wanted[:100]!r}; give an id from list_jobs")
    return {"jobs": [found[0].model_dump(exclude={"ranks"})], "ranks": found[0].ranks}
