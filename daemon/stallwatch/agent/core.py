"""The ranks of this node: admits them, watches them, reports on them and acts on the coordinator's commands."""

import asyncio
import contextlib
import logging
import signal
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any, Protocol

from stallwatch.agent.extension import Extension, RankInfo
from stallwatch.agent.identity import Refused, identify
from stallwatch.agent.inspection.evidence import with_exit_as_of
from stallwatch.agent.inspection.inspector import Inspector
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.ranks.state import Rank
from stallwatch.diagnosis.digests import digest
from stallwatch.model.cluster import Answer, CollectEvidence, Command, Dump, NodeReport, RankStatus, SaveDumps, Workload
from stallwatch.model.evidence import Evidence, Exit
from stallwatch.model.hardware import Hardware
from stallwatch.model.heartbeat import MAX_PROBLEMS, ExtensionMessage, FromHook, Hello, ToHook
from stallwatch.model.incident import JobWarning
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import ENDING_SIGNALS, Phase, WarningKind
from stallwatch.wire.endpoints import MAX_AGENT_MESSAGE_BYTES

log = logging.getLogger(__name__)

TICK_S = 1.0
KEEP_ENDED_S = 180.0
KILL_AFTER_S = 5.0
PRESERVE_S = 1.0  # less than a hook waits for its last words to be heard
MAX_RANKS = 1024
MAX_RANKS_PER_USER = 512
MAX_QUEUED_WARNINGS = 256
_MAX_SENT_DUMP_BYTES = MAX_AGENT_MESSAGE_BYTES * 3 // 4


class Uplink(Protocol):
    """The way to the coordinator, which calls `Agent.execute`, and `Agent.resend` after each new connection."""

    report_every_s: float
    report_gap_s: float

    @property
    def connected(self) -> bool: ...

    async def report(self, report: NodeReport) -> None: ...


class DumpKeeper(Protocol):
    """Keeps dumps on this node. Its methods may block."""

    def save(self, name: str, dumps: list[Dump]) -> None: ...

    def load(self, name: str, ranks: tuple[int, ...]) -> list[Dump]: ...


async def no_workload(process: Process) -> Workload | None:
    return None


def _acknowledge_exit_report(rank: Rank) -> None:
    if rank.send:
        rank.send(ToHook(heard_last_words=True))


class Agent:
    def __init__(self, name: str, clock: Callable[[], float], sample_legacy_nccl: bool = False) -> None:
        self.name = name
        self.now = clock
        self.ranks: dict[str, Rank] = {}
        self.extensions: list[Extension] = []
        self.failed_extensions: set[str] = set()
        self.keeper: DumpKeeper | None = None  # None where the coordinator shares our disk
        self.find_workload: Callable[[Process], Awaitable[Workload | None]] = no_workload
        self.has_aborted = False
        self._sample_legacy_nccl = sample_legacy_nccl
        self._inspector = Inspector(name, clock)
        self._news = asyncio.Event()
        self._warnings: list[JobWarning] = []
        self._reported: dict[str, tuple[object, RankStatus]] = {}
        self._saved_alone: set[tuple[str, int]] = set()
        self._logged_problems: deque[tuple[str, str]] = deque(maxlen=256)
        self._tasks: set[asyncio.Task[Any]] = set()

    def live_ranks(self) -> list[RankInfo]:
        return [rank.info for rank in self.ranks.values() if rank.exit is None and not rank.withdrawn]

    def warn(self, kind: WarningKind, message: str, rank: RankInfo | None = None) -> None:
        warning = JobWarning(kind, message, rank.job, rank.job_id, rank.rank) if rank else JobWarning(kind, message)
        self._warnings = [*self._warnings[1 - MAX_QUEUED_WARNINGS :], warning]
        self._news.set()

    def send_to_hook(self, process: str, topic: str, payload: bytes) -> None:
        if (rank := self.ranks.get(process)) and rank.send:
            rank.send(ToHook(note=ExtensionMessage(topic, payload)))

    async def attach(self, hello: Hello, pid: int, uid: int) -> Rank:
        """`pid` and `uid` come from the kernel. Raises Refused."""
        if pid == 0:
            raise Refused("the rank is outside the agent's pid namespace; run the agent with the host's (hostPID)")
        try:
            process = Process(pid, uid)
            try:
                identity = identify(hello, process, await self.find_workload(process))
                rank = self.ranks.get(process.key)
                if rank is None:
                    self._make_room(uid)
            except BaseException:
                process.close()
                raise
        except OSError:
            raise Refused("the process that connected is gone") from None
        if rank is None:
            rank = self.ranks[process.key] = Rank(process, identity, self.now)
            self._spawn(rank.open_error_log())
            if process.pidfd is not None:
                asyncio.get_running_loop().add_reader(process.pidfd, self._on_exit, rank)
        else:
            process.close()
            rank.on_detach()
            rank.identity, rank.withdrawn = identity, False
        rank.server_fd = hello.server_fd
        for other in self.ranks.values():
            # A wrapper that only imported torch gives way to its child, which has joined the group.
            is_same_seat = (other.identity.job_id, other.identity.rank) == (identity.job_id, identity.rank)
            if is_same_seat and other is not rank and not other.identity.confirmed and other.exit is None:
                other.withdrawn = other.withdrawn or pid in other.process.descendants(loaders_only=False)
        self._reported.pop(process.key, None)
        return rank

    def on_message(self, rank: Rank, message: FromHook) -> None:
        known_problems, was_alive = rank.beat.problems, not rank.has_exit_report
        if message.heartbeat:
            rank.on_heartbeat(message.heartbeat)
        if message.inspection:
            rank.on_inspection(message.inspection)
            if not message.inspection.id:
                failure = rank.beat.failure
                if was_alive and failure and failure.uncaught and not failure.from_peer:
                    self._spawn(self._preserve_peers(rank)).add_done_callback(lambda _: _acknowledge_exit_report(rank))
                else:
                    _acknowledge_exit_report(rank)
        if rank.beat.problems != known_problems:
            self._log_problems(rank)
        for note in message.notes:
            for extension in self.extensions:
                with self.isolating(extension):
                    extension.on_hook_message(rank.info, note.topic, note.payload)
        if self._has_news(rank):
            self._news.set()

    @contextlib.contextmanager
    def isolating(self, extension: Extension) -> Iterator[None]:
        try:
            yield
        except Exception:
            if extension.name not in self.failed_extensions:
                self.failed_extensions.add(extension.name)
                log.exception("the %s extension failed", extension.name)

    def resend(self) -> None:
        """A new coordinator knows nothing."""
        self._reported = {}
        self._news.set()

    async def run(self, uplink: Uplink) -> None:
        for extension in self.extensions:
            self._spawn(self._run_extension(extension))
        self._spawn(self._watch(uplink))
        try:
            while True:
                # Not wait_for, which before Python 3.12 can swallow a cancellation.
                timer = asyncio.get_running_loop().call_later(uplink.report_every_s, self._news.set)
                await self._news.wait()
                timer.cancel()
                self._news.clear()
                if uplink.connected:
                    await uplink.report(self.report())
                await asyncio.sleep(uplink.report_gap_s)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._inspector.close()

    async def drain(self) -> None:
        for extension in self.extensions:
            with self.isolating(extension):
                await extension.drain()
        dead = [rank for rank in self.ranks.values() if rank.exit is None and not rank.process.is_alive()]
        await asyncio.gather(*map(self._on_exit, dead))

    def report(self) -> NodeReport:
        statuses = []
        for key, rank in self.ranks.items():
            before = self._reported[key][1] if key in self._reported else None
            if before and (before.ended or before.withdrawn) and not self._has_news(rank):
                continue
            status = self._status(rank)
            self._reported[key] = rank.state(), status
            if before:
                is_same = before.groups is status.groups
                status = replace(
                    status, identity=None, groups_changed=not is_same, groups=() if is_same else status.groups
                )
            statuses.append(status)
        warnings, self._warnings = tuple(self._warnings), []
        return NodeReport(tuple(statuses), warnings)

    async def execute(self, command: Command) -> Answer:
        if command.look:
            return replace(await self._look(command.look), id=command.id)
        if command.sample:
            return replace(await self._sample(self._chosen(command.sample.processes)), id=command.id)
        if command.save_dumps:
            return Answer(command.id, dumps=await self._save_dumps(command.save_dumps))
        if command.abort:
            self._spawn(self._abort(self._chosen(command.abort.processes)))
        return Answer(command.id)

    def _log_problems(self, rank: Rank) -> None:
        """Once for each job, as its ranks tend to have the same ones."""
        for problem in rank.beat.problems[:MAX_PROBLEMS]:
            if (key := (rank.identity.job_id, problem)) not in self._logged_problems:
                self._logged_problems.append(key)
                log.warning("rank %d of job %s: %s", rank.identity.rank, rank.identity.job, printable(problem, 400))

    async def _preserve_peers(self, crashed: Rank) -> None:
        """The launcher ends a crashed rank's peers at once, and their recorders with them."""
        peers = [x for x in self.ranks.values() if x.identity.job_id == crashed.identity.job_id and x is not crashed]
        if reads := [self._spawn(self._inspector.preserve(peer)) for peer in peers if not peer.has_exit_report]:
            await asyncio.wait(reads, timeout=PRESERVE_S)

    def _chosen(self, processes: tuple[str, ...]) -> list[Rank]:
        return [self.ranks[key] for key in processes if key in self.ranks]

    def _status(self, rank: Rank) -> RankStatus:
        hardware = self._hardware(rank, history=False) if rank.beat.gpu else None
        return rank.status(hardware.slowdown if hardware else "")

    def _hardware(self, rank: Rank, history: bool) -> Hardware | None:
        for extension in self.extensions:
            with self.isolating(extension):
                if hardware := extension.hardware(rank.info, history):
                    return hardware
        return None

    async def _look(self, look: CollectEvidence) -> Answer:
        ranks = self._chosen(look.processes)
        found = await asyncio.gather(*(self._inspector.evidence(rank, look) for rank in ranks))
        now = self.now()
        return Answer(
            statuses=tuple(self._status(rank) for rank in ranks),
            evidence=tuple(
                replace(with_exit_as_of(x, rank, now), hardware=self._hardware(rank, look.detail))
                for rank, (x, _) in zip(ranks, found, strict=True)
            ),
            sources=tuple({source.file: source for _, sources in found for source in sources}.values()),
        )

    async def _sample(self, ranks: list[Rank]) -> Answer:
        """A backend that is not safe to read while it moves is left out by the hook itself, unless forced."""
        look = CollectEvidence((), max_entries=1 << 30, force=self._sample_legacy_nccl)
        readable = [
            rank
            for rank in ranks
            if not rank.is_silent and any(look.force or group.traits.safe_to_read_moving for group in rank.beat.groups)
        ]
        found = await asyncio.gather(*(self._inspector.evidence(rank, look) for rank in readable))
        evidence = Evidence(0, {each.rank: each for each, _ in found})
        reading_s = max((rank.reading.reading_s for rank in readable if rank.reading), default=0.0)
        return Answer(digests=await asyncio.to_thread(digest, evidence), reading_s=reading_s)

    async def _save_dumps(self, order: SaveDumps) -> tuple[Dump, ...]:
        if order.processes:
            dumps = await asyncio.gather(*(self._inspector.dump(x, order.force) for x in self._chosen(order.processes)))
            if self.keeper:
                self._spawn(asyncio.to_thread(self.keeper.save, order.name, dumps))
        else:
            dumps = await asyncio.to_thread(self.keeper.load, order.name, order.send) if self.keeper else []
        sent, size, wanted = [], 0, set(order.send)
        for dump in dumps:
            if dump.rank in wanted:
                size += len(dump.data)
                too_much = self.keeper is not None and size > _MAX_SENT_DUMP_BYTES
                sent.append(Dump(dump.rank, problem=f"kept on {self.name}") if too_much else dump)
        return tuple(sent)

    async def _abort(self, ranks: list[Rank]) -> None:
        for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for rank in [rank for rank in ranks if rank.exit is None]:
                try:
                    for number in numbers:
                        rank.process.send_signal(number)
                    self.has_aborted = True
                except PermissionError:
                    log.warning("may not end rank %d of job %s", rank.identity.rank, rank.identity.job)
            await asyncio.sleep(KILL_AFTER_S)

    def _has_news(self, rank: Rank) -> bool:
        told = self._reported.get(rank.process.key)
        return told is None or told[0] != rank.state()

    def _make_room(self, uid: int) -> None:
        ended = sorted((rank for rank in self.ranks.values() if rank.exit), key=lambda rank: rank.ended_at)
        for rank in ended[: max(0, len(ended) - MAX_RANKS // 4)]:
            self._forget(rank)
        own = sum(rank.process.uid == uid and rank.exit is None for rank in self.ranks.values())
        if len(self.ranks) >= MAX_RANKS or own >= MAX_RANKS_PER_USER:
            raise Refused(f"the node has {MAX_RANKS} ranks already, or the user {MAX_RANKS_PER_USER}")

    def _forget(self, rank: Rank) -> None:
        del self.ranks[rank.process.key]
        self._reported.pop(rank.process.key, None)

    def _on_exit(self, rank: Rank) -> asyncio.Task[None]:
        end = rank.process.exit()
        if rank.beat.phase.is_active and end.signal > 0 and end.signal not in ENDING_SIGNALS:
            self._spawn(self._preserve_peers(rank))
        if rank.process.pidfd is not None:
            asyncio.get_running_loop().remove_reader(rank.process.pidfd)
        return self._spawn(self._record_exit(rank, end, self.now()))

    async def _record_exit(self, rank: Rank, end: Exit, noticed_at: float) -> None:
        # Its last words may still be in the socket, and its status may show only once its parent has collected it.
        for _ in range(10):
            if (rank.send is None or rank.beat.phase is Phase.EXITING) and end != Exit():
                break
            await asyncio.sleep(0.02)
            end = rank.process.exit() if end == Exit() else end
        if end.signal == signal.SIGABRT and rank.error_log and not rank.beat.failure:
            reading = self._spawn(asyncio.to_thread(rank.error_log.cuda_error, rank.identity.rank))
            await asyncio.wait([reading], timeout=PRESERVE_S)
            rank.logged_failure = reading.result() if reading.done() else None
        if rank.exit is None:
            rank.on_exit(end, noticed_at)
            rank.on_detach()
            rank.process.close()
            self._news.set()

    async def _watch(self, uplink: Uplink) -> None:
        alone_at = 0.0  # an ended rank is kept until a coordinator has had time to ask about it
        while True:
            await asyncio.sleep(TICK_S)
            for rank in list(self.ranks.values()):
                if rank.exit:
                    if self.now() - max(rank.ended_at, alone_at) > KEEP_ENDED_S:
                        self._forget(rank)
                elif rank.process.pidfd is None and not rank.process.is_alive():
                    self._on_exit(rank)
                elif rank.still_s >= TICK_S:
                    rank.look_for_work()
                    if rank.is_silent and not rank.stopped and not rank.busy.locked():
                        self._spawn(self._inspector.spy(rank))
                    if self._has_news(rank):
                        self._news.set()
            if not uplink.connected:
                alone_at = self.now()
                self._save_dumps_alone()

    def _save_dumps_alone(self) -> None:
        """With no coordinator to ask for them, dumps are still saved well before the timeout."""
        live = [rank for rank in self.ranks.values() if rank.exit is None]
        due = {
            (x.identity.job_id, s.progress)
            for x in live
            if (s := x.status()).timeout_s and s.waited_s > s.timeout_s / 2
        }
        for job_id in {job_id for job_id, _ in due - self._saved_alone}:
            name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{job_id[:4]}"
            processes = tuple(rank.process.key for rank in live if rank.identity.job_id == job_id)
            log.warning("half of job %s's timeout has passed with no coordinator; saving dumps as %s", job_id, name)
            self._spawn(self._save_dumps(SaveDumps(name, processes, force=True)))
        self._saved_alone = due

    async def _run_extension(self, extension: Extension) -> None:
        with self.isolating(extension):
            await extension.run()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
