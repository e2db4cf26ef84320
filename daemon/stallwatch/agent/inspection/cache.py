"""What the Inspector remembers about one rank from one inspection to the next."""

import asyncio
import math
import weakref
from typing import NamedTuple

from stallwatch.agent.inspection.pyspy import PySpyStack
from stallwatch.agent.ranks.reading import Reading
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.collectives import Group
from stallwatch.recorder.numbering import Numbering
from stallwatch.recorder.recording import Recording


class ParsedReading(NamedTuple):
    """A reading whose dumps have been parsed into entries."""

    reading: Reading
    recording: Recording
    groups: tuple[Group, ...]  # that the entries refer to: the heartbeat's, and any that torch's tables do not list


class InspectionCache:
    """The results of earlier inspections of one rank. Reading a rank costs the job time, so results are reused.

    Each property returns a result only while it is still valid.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank: Rank = weakref.proxy(rank)  # so that the cache goes away with its rank
        self.lock = asyncio.Lock()  # held during an inspection
        self.was_read_in_detail = False  # by the last inspection
        self.preserved: Reading | None = None  # taken when another rank of the job crashed
        self.read_frames_until = -math.inf  # set at that crash, because the launcher is about to end this rank
        self.server_status: object = None  # the recorder's status, when _WorkerServer was last asked for it
        self.pyspy_task: asyncio.Task[str] | None = None  # set while py-spy runs
        self.pyspy_started_at = -math.inf
        self.pyspy_pause_s = 0.0  # between background reads; it grows while py-spy fails
        self.pyspy_retry_at = -math.inf
        self._server_reading: Reading | None = None
        self._replaced_reading: Reading | None = None  # the hook's latest when the server's was taken
        self._parsed: ParsedReading | None = None
        self._numbering, self._numbered_generation = Numbering({}, {}), 0
        self._pyspy_stack: PySpyStack | None = None
        self._pyspy_progress = 0

    @property
    def reading(self) -> Reading | None:
        """The newest reading, whether it came from the hook or from _WorkerServer."""
        if self._rank.reading is not self._replaced_reading:
            self._server_reading = self._replaced_reading = None
        return self._server_reading or self._rank.reading

    def store_server_reading(self, reading: Reading) -> None:
        self._server_reading, self._replaced_reading = reading, self._rank.reading

    def parsed(self, reading: Reading) -> ParsedReading | None:
        return self._parsed if self._parsed and self._parsed.reading is reading else None

    def store_parsed(self, parsed: ParsedReading, numbering: Numbering) -> None:
        self._parsed = parsed
        self._numbering, self._numbered_generation = numbering, parsed.reading.heartbeat.generation

    @property
    def numbering(self) -> Numbering:
        """What earlier dumps showed about the positions of entries. Counts restart with each init_process_group."""
        is_valid = self._numbered_generation == self._rank.heartbeat.generation
        return self._numbering if is_valid else self._numbering._replace(counts={})

    @property
    def pyspy_stack(self) -> PySpyStack | None:
        """The last stack that py-spy read, unless the rank has made progress since."""
        return self._pyspy_stack if self._pyspy_progress == self._rank.times_moved else None

    def store_pyspy_stack(self, stack: PySpyStack) -> None:
        self._pyspy_stack, self._pyspy_progress = stack, self._rank.times_moved
