"""The environment variables that a training job sets, and that the hook inside each rank reads.

The hook must stay light, so it reads them directly and does not load the settings. They are listed here for the
reference manual, and so that the settings loader does not take them for misspelt settings.
"""

JOB_VARIABLES = {
    "STALLWATCH": "Set it to `1`, `true`, `yes` or `on` to turn on the hook and the health checks. "
    "`stallwatch run` sets it for you.",
    "STALLWATCH_SOCKET": "The unix socket of the node's agent. If unset, a rank uses "
    "`/tmp/stallwatch-<uid>/agent.sock` if that exists, and otherwise `/run/stallwatch/agent.sock`. "
    "`stallwatch run` sets it for you.",
    "STALLWATCH_TMPDIR": "The folder that holds `stallwatch-<uid>`, with a user's sockets, in place of `/tmp`. Give "
    "the job, the agent and the commands the same short, absolute path.",
    "STALLWATCH_JOB": "The job's name. If unset, the name is the Slurm job's name and id, or else the script's name. "
    "Give all ranks the same value: ranks with different values count as different jobs.",
    "STALLWATCH_STALL_AFTER": "The job's own value of `stall_after`, such as `90` or `25m`.",
    "STALLWATCH_HARD_LIMIT": "The job's own value of `hard_limit`, such as `20m`.",
    "STALLWATCH_ALLOW_WAITS_IN": "Names of functions, such as `evaluate,save_*`. A rank that is inside one of them "
    "is not called stalled or busy. Proofs, `hard_limit` and the group's timeout still count.",
    "STALLWATCH_ON_INCIDENT": "The job's own value of `on_incident`.",
    "STALLWATCH_WORKER_SERVER": "`auto` (the default), `on` or `off`: whether the hook starts torch's "
    "`_WorkerServer`. That server lets the agent read the Flight Recorder of a rank whose Python interpreter is "
    "frozen. It starts one thread for each CPU, so `auto` leaves it off if the node's ranks would use more than a "
    "tenth of the free process ids, or of the free address space.",
    "STALLWATCH_CHECK_REPLICAS": "`on` (the default), `off` or `gpu`: whether the job's replicas are compared, for the "
    "`diverged` warning. `on` reads only weights that lie on the CPU. `gpu` also reads those on a GPU, which has not "
    "been tried on a real one.",
    "STALLWATCH_CLAIM": "Do not set it. The hook sets it in each rank, so that the rank's child processes, such as "
    "DataLoader workers, are not mistaken for that rank.",
}
