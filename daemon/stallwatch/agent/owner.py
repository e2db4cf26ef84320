"""Works out whose job a rank belongs to. What the agent can verify comes before what the rank says."""

import contextlib
import pwd
from dataclasses import replace

from stallwatch.agent.blocking import run_unless_hung
from stallwatch.model.cluster import RankIdentity
from stallwatch.model.heartbeat import Hello
from stallwatch.model.owner import Owner, owner_name
from stallwatch.runtime.worker import Worker

LOOKUP_S = 0.5  # a directory service may hang, and a rank must not wait for it to be watched
_worker = Worker("user_names")
_names: dict[int, str] = {}


async def with_owner(identity: RankIdentity, hello: Hello) -> RankIdentity:
    claimed, pod, uid = hello.owner or Owner(), identity.workload, identity.owner_uid
    # In Kubernetes a uid is no person, and its name on the node is not its name in the pod.
    user = "" if pod or uid is None else await _user_name(uid)
    names = user, (pod and pod.team) or claimed.team, claimed.slurm_account, identity.slurm_job or claimed.slurm_job
    return replace(identity, owner=Owner(*map(owner_name, names)))


async def _user_name(uid: int) -> str:
    """The uid itself if it has no name, or if the name is slow to come."""
    if uid not in _names:
        with contextlib.suppress(KeyError, OSError):
            await run_unless_hung(_worker, lambda: _names.setdefault(uid, pwd.getpwuid(uid).pw_name), LOOKUP_S)
    return _names.get(uid, str(uid))
