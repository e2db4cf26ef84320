"""How torch's backends differ, in one table. Only `recorder/` goes by their names; other code asks for a trait."""

from dataclasses import dataclass, replace
from functools import lru_cache

GLOO = "gloo"
LEGACY_NCCL = "nccl"
NCCL2 = "nccl2"
NEWEST_TESTED_TORCH = (2, 16)


@dataclass(frozen=True, slots=True)
class Traits:
    """What may be assumed of a backend. Each default is the most cautious choice, and an unknown backend gets them."""

    # What it records is understood well enough to prove a fault.
    tested: bool = False
    # Operations run on the CPU, rather than queue on a device's stream.
    runs_on_host: bool = False
    # Its counter counts the group's collectives and nothing else, so ranks can be compared by it.
    counts_collectives: bool = False
    # Its counter is also the position of its latest entry, so the entries need not be read to know that.
    counter_is_position: bool = False
    # Reading the entries of a job that is moving cannot harm it.
    safe_to_read_moving: bool = False
    # Reading the entries calls the GPU's driver with the GIL held, so a hung driver freezes the interpreter.
    dump_calls_driver: bool = False
    # In a group that also has gloo, one counter numbers the operations of both.
    shares_numbers: bool = True
    # How long finished work may still be shown as outstanding.
    completion_lag_s: float = 1.2
    # How often an unnamed thread of the backend asks the driver about open work. 0 where that is not known.
    watchdog_period_s: float = 0.0
    # The requests to torch's _WorkerServer for its entries, and for its status alone. Empty where there is none.
    entries_request: str = ""
    status_request: str = ""


CAUTIOUS = Traits()
TRAITS = {
    GLOO: Traits(
        tested=True,
        runs_on_host=True,
        safe_to_read_moving=True,
        shares_numbers=False,
        completion_lag_s=0.0,
        entries_request="fr_trace_json",
    ),
    LEGACY_NCCL: Traits(
        tested=True,
        counts_collectives=True,
        counter_is_position=True,
        dump_calls_driver=True,
        shares_numbers=False,
        completion_lag_s=0.0,  # its watchdog looks every 0.1 s, which is less than a heartbeat
        entries_request="dump_nccl_trace_pickle?includecollectives=true&includestacktraces=false",
        status_request="dump_nccl_trace_pickle?includecollectives=false&includestacktraces=false",
    ),
    NCCL2: Traits(
        tested=True,
        counts_collectives=True,
        safe_to_read_moving=True,
        watchdog_period_s=1.0,
        entries_request="fr_trace_json?backend=nccl2",
    ),
}


@lru_cache(maxsize=64)
def traits_of(backend: str, untested_torch: bool = False) -> Traits:
    """Under a torch that was never tested, a backend keeps only what no release would change: where it runs."""
    known = TRAITS.get(backend, CAUTIOUS)
    return replace(CAUTIOUS, runs_on_host=known.runs_on_host) if untested_torch else known
