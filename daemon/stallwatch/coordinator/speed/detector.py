"""Decides when a moving job is profiled, and when it is called slow. It does no I/O, and is told the time."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import fmean, median
from typing import NamedTuple

from stallwatch.coordinator.speed import explain
from stallwatch.coordinator.speed.causes import MIN_STEP_COST_S, Causes, Cost
from stallwatch.coordinator.speed.history import Run
from stallwatch.coordinator.speed.lags import Lags
from stallwatch.coordinator.speed.past import MIN_LOSS, Past
from stallwatch.coordinator.speed.profiles import Item, JobProfile, Turns, shares, turns_in
from stallwatch.coordinator.speed.rate import LATEST_S, StepRate
from stallwatch.coordinator.speed.suspects import MAX_PROFILES, MIN_SERIES_S, Suspects
from stallwatch.model.cluster import RankStatus
from stallwatch.model.steps import MAX_PROFILE_S, RankProfile
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import TimeUse

PROFILE_S = 2.2  # rounded to whole steps
FIRST_PROFILES, FIRST_EVERY_S = 3, 4.0
ROUTINE_SHARE = 0.01  # of the time is spent in routine profiles
WHILE_SLOW = 4  # times as many, so that a recovery is seen soon
RANKS_PER_ROUTINE = 512  # a larger job is profiled less often, in proportion
MAX_READING_SHARE = 0.0002  # of the time goes to reading the entries' durations, as a routine
# Profiles on suspicion draw on an allowance, which a full series can use at once and which refills slowly.
ALLOWED_PROFILES, REFILL_SHARE = 2.0 * MAX_PROFILES, 0.03
LONGER = 1.07  # steps that have grown this much are a reason to look
LOOKED_AT_FOR_S = 60.0
USUAL_PROFILES, RECENT_PROFILES = 4, 3
MIN_TURNS, MAX_TURNS_S, TURNS_REST_S = 6, 35.0, 600.0
EXPLAIN_WITHIN = 8  # profiles' lengths
REPEAT_AFTER_S = 1800.0
COMPARED_RUNS = 3


class Straggler(NamedTuple):
    """A rank that a series of profiles has confirmed as slow."""

    rank: int
    cost: float
    message: str


class SpeedDetector:
    """The speed of one job. Call `observe` every few seconds, and take a profile whenever `wanted_s` asks for one."""

    def __init__(self) -> None:
        self.rate, self.suspects = StepRate(), Suspects()
        self.earlier_runs: tuple[Run, ...] = ()
        self.costs: Mapping[TimeUse, float] = {}  # the share of the job's time that is lost now, by cause
        self.world_size, self._restarts = 0, -1
        self._is_moving = self._is_paused = self._window_had_pause = self._on_device = False
        self._first: list[JobProfile] = []
        self._recent: deque[JobProfile] = deque(maxlen=MAX_PROFILES)
        self._routine_at = self._turns_rest_until = self._allowance_at = -math.inf
        self._allowance = ALLOWED_PROFILES
        self._warned: dict[object, tuple[float, float]] = {}  # when, and at what cost
        self._begin_again()

    def _begin_again(self) -> None:
        self.past, self._causes = Past(), Causes()
        self._usual: deque[JobProfile] = deque(maxlen=USUAL_PROFILES)
        self._turns: dict[Item, Cost] = {}
        self._turn_series: list[JobProfile] | None = None
        self._looked_at: deque[tuple[float, float]] = deque(maxlen=MAX_PROFILES)  # when, and the step time then
        self._slow_since: float | None = None  # while a slowdown waits for profiles that explain it
        self._slow_use: TimeUse | None = None

    @property
    def profile_s(self) -> float:
        # Steps that have just grown longer count at once, or a profile could fall within one and see no progress.
        step_s = max(self.rate.step_s(), self.rate.step_s(LATEST_S))
        return min(MAX_PROFILE_S, step_s * math.ceil(0.95 * PROFILE_S / step_s)) if step_s > 1e-3 else PROFILE_S

    def observe(self, now: float, statuses: Mapping[int, RankStatus]) -> list[str]:
        """Takes the latest status of each live rank, and returns the messages of new `slow` warnings."""
        self.world_size = max(self.world_size, len(statuses))
        self._is_paused = any(x.paused or x.told_to_end or not x.phase.is_active for x in statuses.values())
        self._window_had_pause |= self._is_paused
        window = self.rate.observe(statuses)
        if self.rate.restarts != self._restarts:
            self._restarts = self.rate.restarts
            self._begin_again()
        own = statuses.get(self.rate.rank)
        if own is None or own.totals is None:
            self._is_moving = False
            return []
        self._on_device = not all(group.on_host for group in own.groups)
        has_begun = own.totals.steps > 1 if self.rate.has_optimizer else self.rate.each_s() > 0
        self._is_moving = has_begun and own.still_s < max(PROFILE_S, 1.5 * self.rate.step_s())
        if window:
            totals = {rank: status.totals for rank, status in statuses.items() if status.totals}
            self._causes.add_window(totals, self.rate.step_s(), discard=self._window_had_pause)
            if not self._window_had_pause:
                self.past.add(window, self._earlier_runs_s())
            self._window_had_pause = False
            may_take_turns = (self._causes.at_most[x] >= MIN_LOSS for x in (TimeUse.GC, TimeUse.LOADER))
            if self.rate.has_optimizer and any(may_take_turns) and not self._causes.costs:
                self._look_for_turns(now)
        return [] if self._is_paused else self._warnings(now)

    def wanted_s(self, now: float) -> float:
        """For how long to profile the job now, or 0."""
        if not self._is_moving or self._is_paused:
            return 0.0
        self._allowance += REFILL_SHARE * min(now - self._allowance_at, 1e6) / self.profile_s
        self._allowance, self._allowance_at = min(ALLOWED_PROFILES, self._allowance), now
        # A new look needs enough allowance to see a whole series through.
        goes_on = self.suspects.are_open or self._turn_series is not None
        may_begin = self._allowance >= MAX_PROFILES and self._has_grown_longer(now)
        if self._slow_since is not None or may_begin or (goes_on and self._allowance >= 1):
            self._allowance -= 1
            return self.profile_s
        self._end_series(now)
        return self.profile_s if now >= self._routine_at else 0.0

    def add_profile(
        self, now: float, ranks: Mapping[int, RankProfile], statuses: Mapping[int, RankStatus], has_moved: bool
    ) -> list[Straggler]:
        """Takes the answers to a request for profiles. `has_moved`: the job has made progress meanwhile."""
        profile = job_profile(ranks, statuses, self.rate, now)
        is_first = len(self._first) < FIRST_PROFILES
        is_routine = not (is_first or (self.past.is_steady and self._is_slower_than_usual()))
        self._looked_at.append((now, self.rate.each_s(LATEST_S)))
        if profile is None or not has_moved or any(status.paused for status in statuses.values()):
            self._end_series(now)
            self._plan_routine(now, profile, is_first)
            return []
        self._recent.append(profile)
        if is_first:
            self._first.append(profile)
        if not self.past.slowdown and not self._is_slower_than_usual(profile):
            self._usual.append(profile)
        self._follow_turns(now, profile)
        stragglers = []
        for rank, series in self.suspects.add(profile, Lags(profile, statuses, self._first), is_routine).items():
            message = explain.straggler_message(rank, series.lags, series.profiles)
            if (pace := statuses[rank].pace) and pace.slowdown:
                message += f" Its GPU is throttled: {printable(pace.slowdown, 200)}."
            stragglers.append(Straggler(rank, series.cost, message))
        self._plan_routine(now, profile, is_first)
        return stragglers

    def _plan_routine(self, now: float, profile: JobProfile | None, is_first: bool) -> None:
        reading_s = max(each.reading_s for each in profile.ranks.values()) if profile else 0.0
        gap_s = max(self.profile_s / ROUTINE_SHARE, min(reading_s / MAX_READING_SHARE, 3600.0))
        if self.suspects.costs or self._turns:
            gap_s /= WHILE_SLOW
        gap_s = FIRST_EVERY_S if is_first and profile else gap_s
        self._routine_at = now + gap_s * max(1.0, self.world_size / RANKS_PER_ROUTINE)

    def _is_slower_than_usual(self, profile: JobProfile | None = None) -> bool:
        has_own = profile is not None and self.rate.has_optimizer
        now_s = profile.step_s if profile and has_own else self.rate.each_s(LATEST_S)
        return 0 < LONGER * self.past.usual_s < now_s

    def _has_grown_longer(self, now: float) -> bool:
        """Whether the steps are longer than usual, and than those of the latest profiles."""
        lately = [
            each_s for at, each_s in self._looked_at if now - at < LOOKED_AT_FOR_S or at == self._looked_at[-1][0]
        ]
        return self._is_slower_than_usual() and self.rate.each_s(LATEST_S) > LONGER * max(lately, default=0.0)

    def _end_series(self, now: float) -> None:
        self.suspects.clear()
        if self._turn_series:
            self._turns_rest_until = now + FIRST_EVERY_S
        self._turn_series = None

    def _look_for_turns(self, now: float) -> None:
        if self._turn_series is None and now >= self._turns_rest_until and not self._turns:
            self._turn_series = []

    def _follow_turns(self, now: float, profile: JobProfile) -> None:
        """Follows items that fall on one rank after another, for as long as they seem to cost much."""
        lately = turns_in(list(self._recent)[-RECENT_PROFILES:])
        self._turns = {x: cost for x, cost in self._turns.items() if x in lately and lately[x].cost >= MIN_LOSS / 3}
        if any(self._may_be_costly(*each) and each[1].moves for each in lately.items()):
            self._look_for_turns(now)
        if (series := self._turn_series) is None:
            return
        series.append(profile)
        seconds, waiting = sum(each.seconds for each in series), fmean(each.waiting for each in series)
        found = {item: turns for item, turns in turns_in(series).items() if self._may_be_costly(item, turns)}
        for item, turns in found.items() if seconds >= MIN_SERIES_S else ():
            # On a busy node, any wait for a worker or a lock grows by the wait for a CPU that follows it.
            cost = turns.cost - (0.0 if item.use is TimeUse.GC else fmean(each.cpu_waiting for each in series))
            is_sure = cost >= MIN_LOSS and turns.moves and turns.slowest.total() >= MIN_TURNS
            if is_sure and waiting >= turns.cost / 3 and self._lasts(item, series):
                self._turns[item] = Cost(turns.cost, seconds, tuple(sorted(turns.slowest)), moves=True)
        if self._turns or seconds >= MAX_TURNS_S or (not found and len(series) >= RECENT_PROFILES):
            self._turn_series, self._turns_rest_until = None, now + (TURNS_REST_S if found else TURNS_REST_S / 10)

    def _may_be_costly(self, item: Item, turns: Turns) -> bool:
        is_known = item.use in self._causes.costs
        return not is_known and turns.cost >= 0.7 * MIN_LOSS and turns.cost * self.rate.step_s() >= MIN_STEP_COST_S

    def _lasts(self, item: Item, series: list[JobProfile]) -> bool:
        halves = turns_in(series[: len(series) // 2]), turns_in(series[len(series) // 2 :])
        return all(item in half and half[item].cost >= MIN_LOSS / 2 for half in halves)

    def _earlier_runs_s(self) -> float:
        alike = [each.step_s for each in self.earlier_runs if each.is_like(self.world_size, self.rate.setup)]
        return median(alike[-COMPARED_RUNS:]) / self.rate.per_step if alike and self.rate.per_step else 0.0

    def _warnings(self, now: float) -> list[str]:
        causes = {Item(use): cost for use, cost in self._causes.costs.items()} | self._turns
        messages = [
            explain.cause_message(self._with_place(item), cost, self._on_device)
            for item, cost in causes.items()
            if self._should_warn(now, item, cost.share)
        ]
        messages += self._slowdown_warning(now)
        costs = {item.use: cost.share for item, cost in causes.items()}
        if self.past.slowdown and self._slow_use:
            costs.setdefault(self._slow_use, self.past.slowdown.loss)
        self.costs = costs
        return messages

    def _slowdown_warning(self, now: float) -> Iterator[str]:
        found = self.past.slowdown
        if found is None or (self._slow_use and not self._is_news(now, Past, found.loss)):
            self._slow_since, self._slow_use = None, self._slow_use if found else None
            return
        since = self._slow_since = now if self._slow_since is None else self._slow_since
        profiles = [each for each in self._recent if each.ended_at > since - found.over_s / 2][-RECENT_PROFILES:]
        if len(profiles) < RECENT_PROFILES and now - since < EXPLAIN_WITHIN * self.profile_s:
            return
        self._slow_since = None
        usual = [each for each in self._usual if each.ended_at < since - found.over_s]
        if not (self.rate.has_optimizer or found.against_earlier_runs or explain.is_same_loop(usual, profiles)):
            self._begin_again()
            return
        why = explain.explain_slowdown(found, usual, profiles)
        self._slow_use = why.use
        # A cause that has had its own warning has said all there is to say.
        is_said = why.use in {*self._causes.costs, *(item.use for item in self._turns)}
        if self._should_warn(now, Past, found.loss) and not is_said:
            yield explain.slowdown_message(found, self.rate.per_step, why)

    def _with_place(self, item: Item) -> Item:
        """Adds the line at which the profiles have found most of a cause."""
        recent = list(self._recent)[-RECENT_PROFILES:]
        found = shares(recent, list(recent[-1].ranks)[: explain.MAX_COMPARED]) if recent and not item.place else {}
        return max((each for each in found if each.use is item.use), key=found.__getitem__, default=item)

    def _is_news(self, now: float, subject: object, cost: float) -> bool:
        """Whether it has had no warning yet, or costs much more than at its last."""
        return subject not in self._warned or cost >= self._warned[subject][1] + MIN_LOSS

    def _should_warn(self, now: float, subject: object, cost: float) -> bool:
        """A subject that has been absent for a long time is new again."""
        seen_at, known = self._warned.pop(subject, (-math.inf, 0.0))
        is_news = now - seen_at >= REPEAT_AFTER_S or cost >= known + MIN_LOSS
        self._warned[subject] = now, cost if is_news else known
        return is_news


def job_profile(
    ranks: Mapping[int, RankProfile], statuses: Mapping[int, RankStatus], rate: StepRate, now: float
) -> JobProfile | None:
    """Joins the ranks' answers, leaving out those that make no sense. None if that leaves none."""
    usable = {rank: each for rank, each in sorted(ranks.items()) if rank in statuses and each.is_well_formed}
    if not usable:
        return None
    step_s = usable[rate.rank].step_s if rate.has_optimizer and rate.rank in usable else 0.0
    on_device = not all(group.on_host for group in statuses[min(usable)].groups)
    return JobProfile(usable, now, step_s or rate.step_s(LATEST_S), on_device)
