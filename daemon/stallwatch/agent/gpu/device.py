"""The state of one GPU: its readings, its Xids, and the problems that they show."""

from collections import Counter, deque
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from stallwatch.agent.gpu.problems import Problem, Problems, Symptom
from stallwatch.model import xids
from stallwatch.model.driver_lines import Address
from stallwatch.model.fitness import Service
from stallwatch.model.hardware import Series

HISTORY_S = 300.0
HISTORY_STEP_S = 1.0
SAME_EVENT_S = 10.0  # reports of one Xid from two sources within this time are one event
MAX_XID_CODES = 64
SLOWDOWN_SAMPLES, SLOWDOWN_NEEDED = 5, 3  # one reading is not enough, because the driver's flags flicker
RATE_WINDOW_S = 60.0

# NVML's bits for why the clocks are lowered. The power cap is normal under load, so it never counts as a slowdown.
CLOCK_REASONS = {
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
_SLOWDOWNS = (  # specific causes first, because the general bit (0x8) is set with them
    (0x60, "thermal slowdown", "check its cooling"),
    (0x80, "a power brake", "check the node's power supply"),
    (0x8, "hardware slowdown", "check its cooling and power supply"),
)
_SLOWDOWN_FACTS = {"temperature": "°C", "sm_clock": "MHz"}

_unusable = partial(Symptom, stops_work=True, lasting=True)
_LOST = _unusable("cannot be reached by the driver", xids.REBOOT, service=Service.REBOOT)
_NEEDS_RESET = _unusable("needs a reset according to the driver", xids.RESET, service=Service.RESET)
_NEEDS_REBOOT = _unusable("needs a reboot according to the driver", xids.REBOOT, service=Service.REBOOT)
_NEEDS_DRAIN = Symptom("runs at reduced capacity according to the driver", xids.RESET, service=Service.RESET)
_RECOVERY_ACTIONS = {  # by the value of NVML's recovery action field
    1: _NEEDS_RESET,
    2: _NEEDS_REBOOT,
    3: _NEEDS_DRAIN,
    4: _NEEDS_DRAIN,
    6: _NEEDS_RESET,
    7: _NEEDS_REBOOT,
}
_SILENT = _unusable("does not answer the driver, while the node's other GPUs do", xids.REBOOT, service=Service.REBOOT)
_FLAGS = {
    "remap_pending": Symptom("has a memory row waiting to be remapped", "reset the GPU when it is next idle"),
    "remap_failed": Symptom("has failed to remap a memory row", xids.REPLACE, service=Service.REPAIR),
}
# The Xid that comes with it says whether the GPU needs a reset.
_UNCORRECTED = Symptom("had an uncorrectable memory error", xids.RESET, stops_work=True)


class _Rate(NamedTuple):
    """A limit on how fast some error counters may rise."""

    counters: tuple[str, ...]
    limit: int  # a rise of this much within RATE_WINDOW_S is a problem
    noun: str
    action: str


_RATES = {
    "ecc_errors": _Rate(("ecc_corrected",), 10, "corrected memory errors", "plan to drain the node if they continue"),
    "pcie_errors": _Rate(
        ("pcie_replays",), 100, "PCIe replays", "check that the card and its PCIe riser are firmly seated"
    ),
    "nvlink_errors": _Rate(
        ("nvlink_crc", "nvlink_replay", "nvlink_receive"), 1000, "NVLink errors", "check its NVLinks"
    ),
    "nvlink_recoveries": _Rate(("nvlink_recovery",), 1, "NVLink recoveries", "check its NVLinks"),
}
BUSY_MEMORY_PERCENT = 5
_PLOTS = (  # reading, name, unit, scale
    ("utilization", "utilisation", "%", 1.0),
    ("memory_used", "memory used", "GiB", 2.0**-30),
    ("temperature", "temperature", "°C", 1.0),
    ("power", "power", "W", 1e-3),
    ("sm_clock", "SM clock", "MHz", 1.0),
)


class Gpu:
    """One GPU of the node. It is given readings and Xids, and does no I/O itself."""

    def __init__(self, window_s: float, stale_after: float) -> None:
        self.index = -1  # until NVML lists it
        self.uuid = ""
        self.model = ""
        self.address: Address | None = None
        self.xid_counts: Counter[int] = Counter()
        self._stale_after = stale_after
        self._problems = Problems(window_s)
        self._values: Mapping[str, float] = {}
        self._read_at: float | None = None
        self._answering_since = 0.0
        self._last_values: dict[str, float] = {}  # kept even when a later reading lacks the value
        self._rises: dict[str, deque[tuple[float, float]]] = {name: deque() for name in _RATES}
        self._most_links = 0.0
        self._clock_reasons: deque[int] = deque(maxlen=SLOWDOWN_SAMPLES)
        self._slowdown = ""
        self._history: deque[tuple[float, tuple[float | None, ...]]] = deque()
        # code -> when it was last reported, how often by each source, and whether it was marked fatal
        self._recent_xids: dict[int, tuple[float, Counter[str], bool]] = {}

    @property
    def bus_id(self) -> str:
        return "{:08X}:{:02X}:{:02X}.0".format(*self.address) if self.address else ""

    @property
    def lost(self) -> bool:
        return "lost" in self._problems.conditions

    def silent_s(self, now: float) -> float:
        """Seconds since its last reading."""
        return 0.0 if self._read_at is None else now - self._read_at

    def stale(self, now: float) -> bool:
        return self.silent_s(now) > self._stale_after

    def answered_s(self, since: float, now: float) -> float:
        """For how many seconds after `since` it has given readings without a gap."""
        if self._read_at is None or self.stale(now):
            return 0.0
        return self._read_at - max(since, self._answering_since)

    def values(self, now: float) -> Mapping[str, float]:
        return {} if self.stale(now) else self._values

    def slowdown(self, now: float) -> str:
        """Why its clocks are lowered, or an empty string."""
        return "" if self.stale(now) else self._slowdown

    def is_busy(self, now: float) -> bool:
        """Whether the GPU is computing, judged by its memory activity.

        Utilisation would not do: a kernel that only waits for another rank shows 100%, but hardly uses memory.
        """
        return self.values(now).get("memory_activity", 0) >= BUSY_MEMORY_PERCENT

    def problems(self, now: float) -> list[Problem]:
        """Its current problems. While its readings are stale, the only conditions kept are `lost` and `silent`."""
        conditions = self._problems.conditions
        outdated = set(conditions) - {"lost", "silent"} if self.stale(now) else set()
        return [problem for problem in self._problems.current(now) if problem.name not in outdated]

    def conditions(self, now: float) -> list[str]:
        return [problem.name for problem in self.problems(now) if problem.name in self._problems.conditions]

    def history(self, now: float) -> tuple[Series, ...]:
        series = []
        for column, (_, name, unit, scale) in enumerate(_PLOTS):
            points = [(now - at, value * scale) for at, row in self._history if (value := row[column]) is not None]
            if points:
                ages, values = zip(*points, strict=True)
                series.append(Series(name, unit, ages, values))
        return tuple(series)

    def expect_readings(self, now: float) -> None:
        """Starts the clock, so that a GPU which never gives a reading becomes stale too."""
        if self._read_at is None:
            self._read_at = self._answering_since = now

    def forget_events(self) -> None:
        self._problems.drop_events()

    def set_silent(self, silent: bool, now: float) -> None:
        self._problems.set_condition("silent", _SILENT if silent else None, now - self.silent_s(now))

    def add_xid(self, code: int, source: str, now: float, fatal: bool = False) -> None:
        """Records an Xid.

        NVML and the kernel log report the same events, so for reports that are close in time, the count is that of the
        source which reported more.
        """
        if code not in self._recent_xids and len(self._recent_xids) >= MAX_XID_CODES and code not in xids.XIDS:
            return
        last, reports, was_fatal = self._recent_xids.get(code, (now, Counter(), False))
        if now - last > SAME_EVENT_S:
            reports, was_fatal = Counter(), False
        before = max(reports.values(), default=0)
        reports[source] += 1
        self.xid_counts[code] += max(reports.values()) - before
        self._recent_xids[code] = now, reports, fatal or was_fatal
        xid = xids.meaning(code, fatal or was_fatal)
        if xid.origin is not xids.Origin.APPLICATION:
            lasting = code == xids.FELL_OFF_THE_BUS
            symptom = Symptom(
                f"{xid.what}, Xid {code}", xid.action, xid.stops_work, lasting, xid.is_nvlink, xid.service
            )
            self._problems.add_event(f"xid_{code}{'_fatal' * xid.stops_work}", symptom, now)

    def add_reading(
        self, values: Mapping[str, float], now: float, lost: bool = False, needs_reset: bool = False
    ) -> None:
        advice = _NEEDS_RESET if needs_reset else _RECOVERY_ACTIONS.get(int(values.get("recovery_action", 0)))
        if lost:
            values = {}
        elif not values:
            lost = self.lost  # an empty reading does not show that a lost GPU is back
        elif self.lost or (advice is None and "needs_recovery" in self._problems.conditions):
            self._problems.drop_events()  # the GPU has been reset, so its earlier errors no longer apply
        if self._read_at is None or self.stale(now):
            self._answering_since = now
        self._values, self._read_at = values, now
        self._problems.set_condition("silent", None, now)
        self._problems.set_condition("lost", _LOST if lost else None, now)
        self._problems.set_condition("needs_recovery", advice, now)
        for name, symptom in _FLAGS.items():
            self._problems.set_condition(name, symptom if values.get(name) else None, now)
        self._check_clocks(values, now)
        self._check_links(values, now)
        self._check_counters(values, now)
        self._add_to_history(values, now)

    def _check_clocks(self, values: Mapping[str, float], now: float) -> None:
        self._clock_reasons.append(int(values.get("clock_reasons", 0)))
        needed = 1 if self._slowdown else SLOWDOWN_NEEDED
        self._slowdown, symptom = "", None
        for bits, cause, action in _SLOWDOWNS if values else ():
            if sum(bool(sample & bits) for sample in self._clock_reasons) >= needed:
                facts = [f"{values[name]:.0f} {unit}" for name, unit in _SLOWDOWN_FACTS.items() if name in values]
                self._slowdown = f"{cause} ({', '.join(facts)})" if facts else cause
                symptom = Symptom(f"runs slower because of {self._slowdown}", action)
                break
        self._problems.set_condition("slowdown", symptom, now)

    def _check_links(self, values: Mapping[str, float], now: float) -> None:
        """Compares with the most links that were ever up.

        A link that was never up is not connected, which is no fault.
        """
        up = values.get("nvlinks_up", self._most_links)
        self._most_links = max(self._most_links, up)
        what = f"lost {self._most_links - up:.0f} of its {self._most_links:.0f} NVLinks"
        symptom = Symptom(what, xids.CHECK_LINKS, stops_work=True, is_nvlink=True, service=Service.RESET)
        self._problems.set_condition("nvlink_down", symptom if up < self._most_links else None, now)

    def _check_counters(self, values: Mapping[str, float], now: float) -> None:
        """Checks how much the error counters rose. Their first values are old errors, and a fall means a reset."""

        def rise(counter: str) -> float:
            return (
                max(0.0, values[counter] - self._last_values.get(counter, values[counter]))
                if counter in values
                else 0.0
            )

        if rise("ecc_uncorrected"):
            self._problems.add_event("ecc_uncorrected", _UNCORRECTED, now)
        for name, rate in _RATES.items():
            rises = self._rises[name]
            if amount := sum(map(rise, rate.counters)):
                rises.append((now, amount))
            while rises and now - rises[0][0] > RATE_WINDOW_S:
                rises.popleft()
            total = sum(amount for _, amount in rises)
            symptom = Symptom(f"has rising {rate.noun} ({total:,.0f} in the last minute)", rate.action)
            self._problems.set_condition(name, symptom if total >= rate.limit else None, now)
        self._last_values.update(values)

    def _add_to_history(self, values: Mapping[str, float], now: float) -> None:
        """Old points are dropped only when one is added, so a lost GPU keeps its last minutes."""
        if values and (not self._history or now - self._history[-1][0] >= HISTORY_STEP_S):
            self._history.append((now, tuple(values.get(plot[0]) for plot in _PLOTS)))
            while now - self._history[0][0] > HISTORY_S:
                self._history.popleft()
