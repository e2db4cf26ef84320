"""The tool `list_jobs`: asks the running agents and coordinators for their jobs.

The address comes from the user's settings. A tool call cannot choose it.
"""

from pydantic import BaseModel, ConfigDict, ValidationError

from stallwatch.mcp.folders import Refused
from stallwatch.model.incident import Document
from stallwatch.service.client import NOT_STALLWATCH, Rejected, Unreachable, list_jobs
from stallwatch.settings.schema import Settings


class _Job(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: str
    name: str
    ranks: list[Document] = []


def live_jobs(settings: Settings, wanted: str | None) -> dict[str, list[Document]]:
    """Every running job, or the job called `wanted` together with its ranks."""
    try:
        jobs = [_Job.model_validate(job) for job in list_jobs(settings, with_ranks=bool(wanted))]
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
