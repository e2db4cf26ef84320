"""Watches one job: from heartbeats, through closer looks, to an incident and its end."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import replace

from stallwatch.coordinator.detectors.core import Detectors
from stallwatch.coordinator.evidence.collector import EvidenceCollector
from stallwatch.coordinator.incidents import UNFINISHED, Incidents, OpenIncident
from stallwatch.coordinator.jobs.registry import JobAttempt, JobSummary, Registry
from stallwatch.coordinator.monitor.timing import (
    DETAILED_RANKS,
    WARN_AT_SHARE,
    InspectionDelay,
    Policy,
    is_blocked,
    is_settled,
    is_unchanged,
    representatives,
    seconds_until_due,
    shows_position,
)
from stallwatch.diagnosis import diagnose
from stallwatch.diagnosis.digests import BLOCK, disputed_blocks
from stallwatch.model.cluster import STILL_AFTER_S, CollectEvidence
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import Evidence
from stallwatch.model.frames import user_frame
from stallwatch.model.heartbeat import HEARTBEAT_S
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import duration
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Presence, WarningKind

log = logging.getLogger(__name__)

TICK_S = 1.0
FIRST_SAMPLE_S = 10.0
SECOND_LOOK_S = 0.3
MAX_LOOK_GAP_S = 10.0
EXIT_SETTLES_S = 0.5  # for the victims of an exit to fail and say so
RUN_AHEAD_S = 2.0  # an operation that stands this long is looked at, even while the hosts issue more
CHEAP_DUMP_S = 0.05  # samples that hold a rank's GIL for longer are taken less often, in proportion
RECOVERY_HOLDS_S = 1.0
FORGET_UNREACHABLE_S = 600.0
_LOOK = CollectEvidence((), max_entries=0)


class JobMonitor:
    def __init__(
        self, job: JobAttempt, registry: Registry, incidents: Incidents, policy: Policy, clock: Callable[[], float]
    ) -> None:
        self.job = job
        self.pulse = JobSummary()
        self.symptoms = Detectors(job, incidents)
        self.hang: OpenIncident | None = None
        self._incidents, self._clock = incidents, clock
        self._policy = replace(
            policy,
            stall_after=job.stall_after or policy.stall_after,
            abort=job.on_incident == "abort" if job.on_incident else policy.abort,
        )
        self._gatherer = EvidenceCollector(job, registry, clock)
        self._patience = InspectionDelay()
        self._opened: list[OpenIncident] = []
        self._reported: set[Group] = set()
        self._last_look: tuple[float, Evidence] | None = None
        self._stall: tuple[Verdict, Evidence] | None = None  # the last look's, while the job has not moved since
        self._look_at = 0.0
        self._look_gap_s = SECOND_LOOK_S
        self._longest_wait_s = 0.0
        self._warned: set[WarningKind] = set()
        self._endings = (0, 0)
        self._recovering_since: float | None = None
        self._reachable_at = clock()
        self._sample_at = clock() + min(FIRST_SAMPLE_S, policy.sample_every)

    @property
    def state(self) -> str:
        if self.hang:
            return "incident"
        if self.pulse.suspended:
            return "suspended"
        if not self.pulse.joined:
            return "starting"
        return "suspect" if self.pulse.waiting and self.pulse.still_s >= 2 * TICK_S else "progressing"

    @property
    def open_incidents(self) -> list[OpenIncident]:
        return list(self._opened)

    async def run(self) -> None:
        """Returns when the job is over."""
        self._adopt()
        while True:
            self.job.news.clear()
            try:
                if await self.step():
                    break
            except Exception:
                log.exception("failed while watching job %s", self.job.name)
                if not self.pulse.live:
                    break
                await asyncio.sleep(MAX_LOOK_GAP_S)
            # A large job's reports come in all the time, and summing them up takes a while.
            await asyncio.sleep(self.job.world_size / 40_000)
            until_look_s = self._look_at - self._clock()
            pause_s = min(TICK_S, until_look_s) if until_look_s > 0 else TICK_S
            timer = asyncio.get_running_loop().call_later(pause_s, self.job.news.set)
            await self.job.news.wait()
            timer.cancel()
        for incident in self._opened:
            await self._incidents.close(incident)

    async def step(self) -> bool:
        """Returns whether the job is over."""
        now = self._clock()
        before, pulse = self.pulse, self._take_pulse()
        if pulse.progress != before.progress or pulse.suspended:
            self._on_progress(now, pulse)
        if pulse.waiting:
            self._longest_wait_s = max(self._longest_wait_s, self._standstill_s(pulse))
        if pulse.reachable:
            self._reachable_at = now
        if self.hang and self.hang.document.get(UNFINISHED) and pulse.reachable:
            await self._finish(self.hang)
        if self.hang:
            await self._follow(self.hang, now, pulse)
        if not pulse.live:
            await self._look_back(pulse)
            return True
        if not pulse.reachable:
            return self.job.superseded or now - self._reachable_at > FORGET_UNREACHABLE_S
        if self.hang or pulse.suspended:
            return False
        self.symptoms.check(now)
        if (pulse.failed, pulse.ended) != self._endings:
            self._endings, self._look_gap_s = (pulse.failed, pulse.ended), SECOND_LOOK_S
            self._look_at, self._stall = now + EXIT_SETTLES_S, None
        threshold_s = self._policy.threshold_s(pulse)
        is_suspect = pulse.waiting and self._standstill_s(pulse) >= self._patience.seconds(now, threshold_s)
        if now >= self._look_at and (is_suspect or pulse.failed or pulse.timeout_share >= WARN_AT_SHARE):
            await self._investigate(_LOOK)
        elif now >= self._sample_at and self._policy.sample_every and not pulse.told_to_end:
            self._sample_at = now + self._policy.sample_every
            await self._sample()
            self._sample_at += self._policy.sample_every * max(
                0.0, min(self._gatherer.reading_s / CHEAP_DUMP_S, 20) - 1
            )
        if not self.hang:
            await self._warn_if_due(threshold_s)
        return False

    async def snapshot(self, force: bool) -> tuple[str, dict[str, object]]:
        """Evidence on demand. Returns its folder and its document."""
        evidence = await self._gatherer.look(
            replace(_LOOK, detail=True, force=force), representatives(self.job.world_size, None)
        )
        return await self._incidents.snapshot(
            self.job, self._gatherer, None, evidence, self._policy.wanted_dumps(self.job.world_size, None), force
        )

    def _take_pulse(self) -> JobSummary:
        self.pulse = self.job.pulse(self._clock())
        return self.pulse

    def _adopt(self) -> None:
        """After a restart, an incident on disk is this job's if the job's processes are older than it."""
        age_s = self._clock() - min((seat.started_at for seat in self.job.seats.values()), default=self._clock())
        self._opened = self._incidents.adopt(self.job.id, age_s)
        self.hang = next((each for each in reversed(self._opened) if not each.moved_on), None)

    def _runs_ahead(self, pulse: JobSummary) -> bool:
        """Hosts go on issuing behind an operation that stands. One that stands for longer was left open on purpose."""
        return not pulse.suspended and RUN_AHEAD_S <= pulse.waited_s < self._policy.threshold_s(pulse)

    def _standstill_s(self, pulse: JobSummary) -> float:
        return max(pulse.still_s, pulse.waited_s if self._runs_ahead(pulse) else 0.0)

    def _on_progress(self, now: float, pulse: JobSummary) -> None:
        if self._runs_ahead(pulse):
            self._stall = None
            return
        if self._longest_wait_s >= STILL_AFTER_S and pulse.joined:
            self._patience.note_harmless_wait(now, self._longest_wait_s)
        self._longest_wait_s, self._stall = 0.0, None
        self._warned.discard(WarningKind.NO_PROGRESS)
        if pulse.timeout_share < WARN_AT_SHARE and not pulse.failed:
            self._warned.discard(WarningKind.NEAR_TIMEOUT)
            self._last_look, self._look_at, self._look_gap_s = None, 0.0, SECOND_LOOK_S

    async def _look_back(self, pulse: JobSummary) -> None:
        """A job can die, or finish with corrupt results, faster than anything shows in its heartbeats."""
        if self.hang is None and self.job.seats:
            await (self._investigate(_LOOK) if pulse.failed else self._sample())

    async def _sample(self) -> None:
        if not self._policy.sample_every:
            return
        for group, starts in disputed_blocks(await self._gatherer.sample()).items():
            if group not in self._reported and not self.hang:
                # In a large job only a little of each rank's history is sent, so choose what is least likely gone.
                focus = CollectEvidence((), max_entries=BLOCK, focus_group=group.name, focus_position=starts[-1])
                await self._investigate(focus, only=Cause.MISMATCH)

    async def _investigate(self, look: CollectEvidence, only: Cause | None = None) -> None:
        started = self._clock()
        verdict, evidence = (only is None and await self._look_at_late_ranks()) or await self._look_at_all(look)
        self._stall = (verdict, evidence) if verdict and verdict.cause is Cause.STALLED and only is None else None
        due_s = self._due_in(verdict, evidence) if verdict and only in (None, verdict.cause) else math.inf
        if verdict and due_s <= 0:
            await self._conclude(verdict, evidence, look)
        # Looking takes at most a fifth of the time, however large the job.
        now = self._clock()
        gap_s = min(due_s - (now - started), max(self._look_gap_s, 4 * (now - started)))
        self._look_at = now + max(SECOND_LOOK_S, gap_s)
        self._look_gap_s = min(2 * self._look_gap_s, MAX_LOOK_GAP_S)

    async def _look_at_all(self, look: CollectEvidence) -> tuple[Verdict | None, Evidence]:
        started = self._clock()
        evidence = replace(await self._gatherer.look(look), reported=frozenset(self._reported))
        if self._last_look and (interval_s := started - self._last_look[0]) >= SECOND_LOOK_S * 0.9:
            evidence = replace(evidence, settled=is_settled(self._last_look[1], evidence, interval_s))
        self._last_look = self._clock(), evidence
        return await asyncio.to_thread(diagnose, evidence), evidence

    async def _look_at_late_ranks(self) -> tuple[Verdict, Evidence] | None:
        """In a large job, ranks that were blocked and say that they still are need not be read again."""
        if self._stall is None or self.job.world_size <= DETAILED_RANKS:
            return None
        (verdict, known), now = self._stall, self._clock()
        in_doubt = [
            rank
            for rank, seat in self.job.seats.items()
            if not (seat.status.waiting and seat.presence(now) is Presence.WATCHED)
            or not (rank in known.ranks and is_blocked(known.ranks[rank]))
        ]
        fresh = await self._gatherer.look(_LOOK, in_doubt)
        if not all(rank in known.ranks and is_unchanged(known.ranks[rank], x) for rank, x in fresh.ranks.items()):
            return None
        return verdict, replace(known, ranks={**known.ranks, **fresh.ranks}, settled=False)

    def _due_in(self, verdict: Verdict, evidence: Evidence) -> float:
        if any(each.is_about(verdict) for each in self._opened):
            self._reported.update([verdict.group] if verdict.group else ())
            return math.inf
        now, pulse = self._clock(), self._take_pulse()
        unheard = (now - seat.heard_at for seat in self.job.seats.values() if seat.presence(now) is Presence.LOST)
        lost_s = min(unheard, default=0.0) if verdict.cause is Cause.LOST else 0.0
        known_s = now - self.job.known_since if pulse.live else math.inf
        return seconds_until_due(verdict, evidence, pulse, self._policy.threshold_s(pulse), known_s, lost_s)

    async def _conclude(self, first: Verdict, evidence: Evidence, look: CollectEvidence) -> None:
        """Only now is it worth reading frames and source, and reading legacy NCCL on every rank."""
        began_at = self._clock() - self._ago_s(first, evidence)
        is_recorded = first.proven and first.cause is Cause.MISMATCH and first.position > 0
        if is_recorded and first.group:
            look = replace(look, focus_group=first.group.name, focus_position=max(1, first.position - 2))
        closer = await self._gatherer.look(
            replace(look, detail=True, force=True), representatives(self.job.world_size, first)
        )
        fresher = {
            rank: each
            for rank, each in closer.ranks.items()
            if each.current or not evidence.ranks.get(rank, each).current
        }
        detailed = replace(evidence, ranks={**evidence.ranks, **fresher}, sources=closer.sources)
        verdict = await asyncio.to_thread(diagnose, detailed)
        if (
            is_recorded
            and (verdict is None or verdict.cause is not Cause.MISMATCH)
            and not shows_position(closer, first)
        ):
            verdict, detailed = first, evidence  # the buffer has wrapped since, but the proof stands
        if verdict is None or self._due_in(verdict, detailed) > 0:
            return
        if self._is_last_call(verdict, detailed):
            note = (
                f"Reported because {duration(self.pulse.waited_s)} of the {duration(self.pulse.timeout_s)} timeout "
                "have passed; it may only be slow."
            )
            verdict = replace(verdict, notes=(note, *verdict.notes))
        self.hang = await self._incidents.open(
            self.job,
            self.pulse,
            self._clock() - began_at,
            verdict,
            detailed,
            self._gatherer,
            self._policy.wanted_dumps(self.job.world_size, verdict),
        )
        self._opened.append(self.hang)
        if verdict.cause is Cause.MISMATCH and verdict.group:
            self._reported.add(verdict.group)
        # The dumps take time, in which a rank that was only slow may have come.
        now = self._clock()
        is_spared = not verdict.proven and self._is_recovering(self.hang, now, self.job.pulse(now))
        if self._policy.aborts(verdict) and not is_spared:
            await self._gatherer.abort()

    def _ago_s(self, verdict: Verdict, evidence: Evidence) -> float:
        """The fault lies somewhere between two heartbeats, so count half of one."""
        ends = [each.exit.age_s for rank in verdict.culprit_ranks if (each := evidence.ranks.get(rank)) and each.exit]
        stopped_s = max(self.pulse.still_s, self.pulse.waited_s)
        return max(ends) if ends else 0.0 if verdict.finished else stopped_s + HEARTBEAT_S / 2

    def _is_last_call(self, verdict: Verdict, evidence: Evidence) -> bool:
        """Whether only the nearness of the timeout makes this an incident."""
        late = verdict.culprit_ranks if verdict.cause is Cause.STALLED else ()
        quiet_s = min([self.pulse.still_s, *(evidence.ranks[rank].idle_s for rank in late if rank in evidence.ranks)])
        return not verdict.proven and quiet_s < self._policy.threshold_s(self.pulse)

    async def _finish(self, hang: OpenIncident) -> None:
        """A predecessor announced it and was killed. If the job still hangs, the evidence is there to take."""
        if not hang.document["proven"] and hang.has_moved(self.job):
            return  # a forced look can harm a moving job, and would take any brief wait for the stall
        evidence = await self._gatherer.look(replace(_LOOK, detail=True, force=True))
        evidence = replace(evidence, settled=bool(hang.document["proven"]))
        verdict = await asyncio.to_thread(diagnose, evidence)
        wanted = self._policy.wanted_dumps(self.job.world_size, verdict)
        await self._incidents.finish(hang, self.job, verdict, evidence, self._gatherer, wanted)
        if verdict and verdict.cause is hang.cause and self._policy.aborts(verdict):
            await self._gatherer.abort()

    async def _follow(self, hang: OpenIncident, now: float, pulse: JobSummary) -> None:
        """A timeout moves counters too, and so does the clean-up after it, so a recovery has to hold."""
        if not self._is_recovering(hang, now, pulse):
            self._recovering_since = None
            return
        self._recovering_since = self._recovering_since or now
        if now - self._recovering_since >= RECOVERY_HOLDS_S or not pulse.live:
            self.hang = self._recovering_since = None
            if await self._incidents.note_recovery(hang):
                self._opened.remove(hang)

    def _is_recovering(self, hang: OpenIncident, now: float, pulse: JobSummary) -> bool:
        has_moved = hang.has_moved(self.job) and pulse.waited_s < now - hang.opened_at
        is_cut_short = pulse.failed or any(seat.status.told_to_end for seat in self.job.seats.values())
        return has_moved and not is_cut_short and hang.cause is not Cause.EXITED

    async def _warn_if_due(self, threshold_s: float) -> None:
        pulse = self.pulse
        if pulse.told_to_end or pulse.failed:
            return
        if pulse.timeout_share >= WARN_AT_SHARE and self._last_look and WarningKind.NEAR_TIMEOUT not in self._warned:
            kind = WarningKind.NEAR_TIMEOUT
        elif (
            not pulse.waiting
            and pulse.idle_s >= threshold_s
            and WarningKind.NO_PROGRESS not in self._warned
            and self._is_distributed()
        ):
            kind = WarningKind.NO_PROGRESS
        else:
            return
        self._warned.add(kind)
        force = kind is WarningKind.NEAR_TIMEOUT
        evidence = await self._gatherer.look(
            replace(_LOOK, detail=True, force=force), None if force else representatives(self.job.world_size, None)
        )
        verdict = await asyncio.to_thread(diagnose, evidence) if force else None
        if force:
            if verdict is None:
                return
            message = (
                f"{duration(pulse.waited_s)} of the {duration(pulse.timeout_s)} timeout have passed. {verdict.summary}"
            )
        else:
            message = (
                f"Every rank has been quiet for {duration(pulse.idle_s)}, with nothing in flight: {_places(evidence)}."
            )
        wanted = self._policy.wanted_dumps(self.job.world_size, verdict) if force else ()
        folder, _ = await self._incidents.snapshot(self.job, self._gatherer, verdict, evidence, wanted, force)
        rank = verdict.culprit_ranks[0] if verdict and len(verdict.culprits) == 1 else -1
        self.symptoms.warn(kind, f"{message} Evidence: {folder}", rank, evidence=folder)

    def _is_distributed(self) -> bool:
        """A process that only has a launcher's variables may be a launcher itself."""
        seats = self.job.seats.values()
        return len(seats) == self.job.world_size or any(seat.identity.confirmed for seat in seats)


def _places(evidence: Evidence) -> str:
    places: dict[str, list[int]] = {}
    for rank, each in evidence.ranks.items():
        if each.exit is None:
            places.setdefault(str(user_frame(each.stack) or next(iter(each.stack), "an unknown line")), []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} at {place}" for place, ranks in list(places.items())[:4])
