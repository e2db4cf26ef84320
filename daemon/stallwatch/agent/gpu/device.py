"""One GPU: its readings and Xids, and what they say is wrong with it."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from stallwatch.agent.gpu import xids
from stallwatch.agent.gpu.kernel_log import Address
from stallwatch.agent.gpu.problems import Symptom, Trouble, Troubles
from stallwatch.model.hardware import Series

HISTORY_S = 300.0
HISTORY_STEP_S = 1.0
SAME_EVENT_S = 10.0  # the longest that one source may trail another
MAX_XID_CODES = 64
SLOWDOWN_SAMPLES, SLOWDOWN_NEEDED = 5, 3  # the reasons are an instant's sample, and flicker
RATE_WINDOW_S = 60.0

# The power cap (0x4) is normal under load, so it is a metric and never a slowdown.
CLOCK_REASONS = {
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
_SLOWDOWNS = (  # the specific before the general, which comes with them
    (0x60, "thermal slowdown", "check its cooling"),
    (0x80, "a power brake", "check the node's power supply"),
    (0x8, "hardware slowdown", "check its cooling and power supply"),
)
_SLOWDOWN_FACTS = {"temperature": "°C", "sm_clock": "MHz"}

_LOST = Symptom("is lost to the driver", xids.REBOOT, stops_work=True, lasting=True)
_NEEDS_RESET = Symptom("needs a reset, says the driver", xids.RESET, stops_work=True, lasting=True)
_NEEDS_REBOOT = Symptom("needs a reboot, says the driver", xids.REBOOT, stops_work=True, lasting=True)
_NEEDS_DRAIN = Symptom("runs at reduced capacity, says the driver", xids.RESET)
_RECOVERY_ACTIONS = {
    1: _NEEDS_RESET,
    2: _NEEDS_REBOOT,
    3: _NEEDS_DRAIN,
    4: _NEEDS_DRAIN,
    6: _NEEDS_RESET,
    7: _NEEDS_REBOOT,
}
_SILENT = Symptom(
    "does not answer the driver, while the node's other GPUs do", xids.REBOOT, stops_work=True, lasting=True
)
_FLAGS = {
    "remap_pending": Symptom("has a memory row waiting to be remapped", "reset the GPU when it is next idle"),
    "remap_failed": Symptom("has failed to remap a memory row", xids.REPLACE),
}
_UNCORRECTED = Symptom("had an uncorrectable memory error", xids.RESET, stops_work=True)


class _Rate(NamedTuple):
    counters: tuple[str, ...]
    limit: int  # in RATE_WINDOW_S
    noun: str
    action: str


_RATES = {
    "ecc_errors": _Rate(("ecc_corrected",), 10, "corrected memory errors", "plan to drain the node if they go on"),
    "pcie_errors": _Rate(("pcie_replays",), 100, "PCIe replays", "check its seating and riser"),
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
    def __init__(self, window_s: float, stale_after: float) -> None:
        self.index = -1  # until NVML lists it
        self.uuid = ""
        self.model = ""
        self.address: Address | None = None
        self.xid_counts: Counter[int] = Counter()
        self._stale_after = stale_after
        self._troubles = Troubles(window_s)
        self._values: Mapping[str, float] = {}
        self._read_at: float | None = None
        self._steady_since = 0.0
        self._counted: dict[str, float] = {}  # the last known value of each reading
        self._rises: dict[str, deque[tuple[float, float]]] = {name: deque() for name in _RATES}
        self._most_links = 0.0
        self._clock_reasons: deque[int] = deque(maxlen=SLOWDOWN_SAMPLES)
        self._slowdown = ""
        self._history: deque[tuple[float, tuple[float | None, ...]]] = deque()
        self._bursts: dict[int, tuple[float, Counter[str], bool]] = {}  # code -> when, reports by source, fatal

    @property
    def bus_id(self) -> str:
        return "{:08X}:{:02X}:{:02X}.0".format(*self.address) if self.address else ""

    @property
    def lost(self) -> bool:
        return "lost" in self._troubles.conditions

    def silent_s(self, now: float) -> float:
        return 0.0 if self._read_at is None else now - self._read_at

    def stale(self, now: float) -> bool:
        return self.silent_s(now) > self._stale_after

    def answered_s(self, since: float, now: float) -> float:
        """For how much of the time since then it has answered without a gap."""
        if self._read_at is None or self.stale(now):
            return 0.0
        return self._read_at - max(since, self._steady_since)

    def values(self, now: float) -> Mapping[str, float]:
        return {} if self.stale(now) else self._values

    def slowdown(self, now: float) -> str:
        return "" if self.stale(now) else self._slowdown

    def is_busy(self, now: float) -> bool:
        """Utilisation cannot tell: a kernel that waits for a peer shows 100%. But it hardly touches the memory."""
        return self.values(now).get("memory_activity", 0) >= BUSY_MEMORY_PERCENT

    def troubles(self, now: float) -> list[Trouble]:
        """Old readings prove nothing, but a GPU that was lost stays so until one says otherwise."""
        conditions = self._troubles.conditions
        doubtful = set(conditions) - {"lost", "silent"} if self.stale(now) else set()
        return [trouble for trouble in self._troubles.current(now) if trouble.name not in doubtful]

    def worst_fault(self, now: float) -> Symptom | None:
        """A fault of this GPU that can stop a job, preferably a lasting one. None if it has no such fault."""
        faults = [trouble.symptom for trouble in self.troubles(now) if trouble.symptom.stops_work]
        return max(faults, key=lambda symptom: symptom.lasting, default=None)

    def conditions(self, now: float) -> list[str]:
        return [trouble.name for trouble in self.troubles(now) if trouble.name in self._troubles.conditions]

    def history(self, now: float) -> tuple[Series, ...]:
        series = []
        for column, (_, name, unit, scale) in enumerate(_PLOTS):
            points = [(now - at, value * scale) for at, row in self._history if (value := row[column]) is not None]
            if points:
                ages, values = zip(*points, strict=True)
                series.append(Series(name, unit, ages, values))
        return tuple(series)

    def expect_readings(self, now: float) -> None:
        if self._read_at is None:
            self._read_at = self._steady_since = now

    def set_silent(self, silent: bool, now: float) -> None:
        self._troubles.set_condition("silent", _SILENT if silent else None, now - self.silent_s(now))

    def add_xid(self, code: int, source: str, now: float, fatal: bool = False) -> None:
        """NVML and the kernel log report the same events, so of reports close in time the fuller source counts."""
        if code not in self._bursts and len(self._bursts) >= MAX_XID_CODES and code not in xids.XIDS:
            return
        last, reports, was_fatal = self._bursts.get(code, (now, Counter(), False))
        if now - last > SAME_EVENT_S:
            reports, was_fatal = Counter(), False
        before = max(reports.values(), default=0)
        reports[source] += 1
        self.xid_counts[code] += max(reports.values()) - before
        self._bursts[code] = now, reports, fatal or was_fatal
        xid = xids.meaning(code, fatal or was_fatal)
        if xid.origin is not xids.Origin.APPLICATION:
            lasting = code == xids.FELL_OFF_THE_BUS
            symptom = Symptom(f"{xid.what}, Xid {code}", xid.action, xid.stops_work, lasting, xid.is_nvlink)
            self._troubles.add_event(f"xid_{code}{'_fatal' * xid.stops_work}", symptom, now)

    def add_reading(
        self, values: Mapping[str, float], now: float, lost: bool = False, needs_reset: bool = False
    ) -> None:
        advice = _NEEDS_RESET if needs_reset else _RECOVERY_ACTIONS.get(int(values.get("recovery_action", 0)))
        if lost:
            values = {}
        elif not values:
            lost = self.lost  # a failure of another kind is no recovery
        elif self.lost or (advice is None and "needs_recovery" in self._troubles.conditions):
            self._troubles.drop_events()  # it has been reset
        if self._read_at is None or self.stale(now):
            self._steady_since = now
        self._values, self._read_at = values, now
        self._troubles.set_condition("silent", None, now)
        self._troubles.set_condition("lost", _LOST if lost else None, now)
        self._troubles.set_condition("needs_recovery", advice, now)
        for name, symptom in _FLAGS.items():
            self._troubles.set_condition(name, symptom if values.get(name) else None, now)
        self._judge_clocks(values, now)
        self._judge_links(values, now)
        self._judge_counters(values, now)
        self._remember(values, now)

    def _judge_clocks(self, values: Mapping[str, float], now: float) -> None:
        self._clock_reasons.append(int(values.get("clock_reasons", 0)))
        needed = 1 if self._slowdown else SLOWDOWN_NEEDED
        self._slowdown, symptom = "", None
        for bits, cause, action in _SLOWDOWNS if values else ():
            if sum(bool(sample & bits) for sample in self._clock_reasons) >= needed:
                facts = [f"{values[name]:.0f} {unit}" for name, unit in _SLOWDOWN_FACTS.items() if name in values]
                self._slowdown = f"{cause} ({', '.join(facts)})" if facts else cause
                symptom = Symptom(f"is held back by {self._slowdown}", action)
                break
        self._troubles.set_condition("slowdown", symptom, now)

    def _judge_links(self, values: Mapping[str, float], now: float) -> None:
        """Links that were never up are not wired."""
        up = values.get("nvlinks_up", self._most_links)
        self._most_links = max(self._most_links, up)
        what = f"lost {self._most_links - up:.0f} of its {self._most_links:.0f} NVLinks"
        symptom = Symptom(what, xids.CHECK_LINKS, stops_work=True, is_nvlink=True)
        self._troubles.set_condition("nvlink_down", symptom if up < self._most_links else None, now)

    def _judge_counters(self, values: Mapping[str, float], now: float) -> None:
        """Only a rise matters: the first reading is history, and a fall is a reset."""

        def rise(counter: str) -> float:
            return max(0.0, values[counter] - self._counted.get(counter, values[counter])) if counter in values else 0.0

        if rise("ecc_uncorrected"):
            self._troubles.add_event("ecc_uncorrected", _UNCORRECTED, now)
        for name, rate in _RATES.items():
            rises = self._rises[name]
            if amount := sum(map(rise, rate.counters)):
                rises.append((now, amount))
            while rises and now - rises[0][0] > RATE_WINDOW_S:
                rises.popleft()
            total = sum(amount for _, amount in rises)
            symptom = Symptom(f"has rising {rate.noun} ({total:,.0f} in the last minute)", rate.action)
            self._troubles.set_condition(name, symptom if total >= rate.limit else None, now)
        self._counted.update(values)

    def _remember(self, values: Mapping[str, float], now: float) -> None:
        """A lost GPU keeps the minutes before it went."""
        if values and (not self._history or now - self._history[-1][0] >= HISTORY_STEP_S):
            self._history.append((now, tuple(values.get(plot[0]) for plot in _PLOTS)))
            while now - self._history[0][0] > HISTORY_S:
                self._history.popleft()
