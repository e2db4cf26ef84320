"""Decides whether the hook is loaded into this process. It imports little, as the answer is often no."""

import os

from stallwatch.hook import stderr
from stallwatch.model.spelling import parse_switch
from stallwatch.model.text import printable
from stallwatch.runtime.headroom import Need
from stallwatch.wire.endpoints import ENABLE_VARIABLE

# Its modules, and its thread's stack and malloc arena.
_NEED = Need(threads=0, address_space=100 << 20)


def start() -> None:
    """Loads the hook if it is turned on and there is room for it."""
    value = os.environ.get(ENABLE_VARIABLE, "")
    try:
        if not (value.strip() and parse_switch(value)):
            return
    except ValueError as error:
        stay_off(f"{ENABLE_VARIABLE}={printable(value, 40)} cannot be read: {error}")
        return
    if shortage := _NEED.shortage():
        stay_off(shortage)
        return
    from stallwatch.hook.lifecycle import install

    install()


def stay_off(why: str) -> None:
    """Says why the job is not watched. The other ranks, and this process's children, do not repeat it."""
    os.environ[ENABLE_VARIABLE] = "0"
    if (os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "0") == "0":
        stderr.say(f"stallwatch: this job is not watched: {why}")
