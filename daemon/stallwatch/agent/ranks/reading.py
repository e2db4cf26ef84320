"""A rank's dumps from one moment, and what makes them out of date."""

from dataclasses import dataclass

from stallwatch.model.heartbeat import Heartbeat, RawDump


@dataclass(frozen=True, eq=False)
class Reading:
    """A rank's unparsed Flight Recorder dumps from one moment. They stay valid until the rank makes progress."""

    heartbeat: Heartbeat  # from the same moment
    dumps: tuple[RawDump, ...]
    has_frames: bool
    gaps: tuple[str, ...]  # why some backends have no dump
    taken_at: float
    reading_s: float = 0.0  # how long the dumps held the GIL
    from_worker_server: bool = False  # otherwise the hook sent them


def progress_in(heartbeat: Heartbeat) -> object:
    """The parts of a heartbeat that change when the rank makes progress."""
    counts = [(counter.issued, counter.transfers) for counter in heartbeat.counters]
    return heartbeat.generation, heartbeat.groups_created, counts, heartbeat.lanes
