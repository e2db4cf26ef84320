"""Turns uids into the names of users."""

import pwd
from functools import lru_cache, partial

from stallwatch.agent.blocking import run_unless_hung
from stallwatch.runtime.worker import Worker

LOOKUP_S = 0.5  # a directory service may hang, and a rank must not wait for it to be watched
_worker = Worker("user_names")


async def user_name(uid: int) -> str:
    """The uid itself if it has no name, or if the name is slow to come."""
    try:
        return await run_unless_hung(_worker, partial(_look_up, uid), LOOKUP_S)
    except (KeyError, OSError):
        return str(uid)


@lru_cache(maxsize=4096)
def _look_up(uid: int) -> str:
    return pwd.getpwuid(uid).pw_name
