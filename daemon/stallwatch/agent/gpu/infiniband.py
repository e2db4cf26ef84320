"""Reads the state and the error counters of InfiniBand and RoCE ports from sysfs."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stallwatch.agent.gpu.problems import Problems, Symptom
from stallwatch.model.text import printable

MAX_PORTS = 256
COUNTERS_EVERY = 10  # readings; reading a counter costs a command to the adapter's firmware
ACTIVE = (4, 5)  # ACTIVE and ACTIVE_DEFER
ERROR_COUNTERS = (
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_rcv_errors",
    "port_xmit_discards",
    "symbol_error",
)
_CHECK = "check its cable and switch port"


class Port(NamedTuple):
    """One reading of a port."""

    device: str
    number: str
    up: bool
    errors: Mapping[str, int]


def read_ports(root: Path, counters: bool = True) -> list[Port]:
    ports = []
    for folder in sorted(root.glob("*/ports/*"))[:MAX_PORTS]:
        if (state := _number(folder / "state")) is not None:
            names = ERROR_COUNTERS if counters else ()
            errors = {name: count for name in names if (count := _number(folder / "counters" / name)) is not None}
            ports.append(Port(printable(folder.parts[-3], 64), printable(folder.name, 8), state in ACTIVE, errors))
    return ports


def _number(path: Path) -> int | None:
    """Reads a file such as '4: ACTIVE' or '17'. Returns None for a counter that the adapter does not have."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return int(file.read(64).partition(":")[0])
    except (OSError, ValueError):
        return None


class PortTracker:
    """The node's ports, compared from one reading to the next to find problems.

    Two cases are not problems: a port that was never up has no cable, and a port that disappears has been moved into a
    pod.
    """

    def __init__(self, problems: Problems) -> None:
        self.ports: dict[str, Port] = {}
        self.read_at: float | None = None
        self._problems = problems
        self._been_up: set[str] = set()

    def update(self, ports: list[Port], now: float) -> None:
        before, self.ports, self.read_at = self.ports, {}, now
        for port in ports:
            name = f"{port.device}:{port.number}"
            old_errors = before[name].errors if name in before else {}
            self.ports[name] = port._replace(errors=port.errors or old_errors)
            down = name in self._been_up and not port.up
            if port.up:
                self._been_up.add(name)
            lost = Symptom(f"lost InfiniBand port {name}", _CHECK, stops_work=True)
            self._problems.set_condition(name, lost if down else None, now)
            risen = {counter for counter, count in port.errors.items() if count > old_errors.get(counter, count)}
            # This is a fault even though the link is back, because transfers that were under way have failed.
            if port.up and "link_downed" in risen:
                flap = Symptom(f"had InfiniBand port {name} go down and come back", _CHECK, stops_work=True)
                self._problems.add_event(f"{name} flap", flap, now)
            elif port.up and risen & {"link_error_recovery", "local_link_integrity_errors"}:
                self._problems.add_event(
                    f"{name} errors", Symptom(f"has link errors on InfiniBand port {name}", _CHECK), now
                )
        for name in before.keys() - self.ports.keys():
            self._problems.set_condition(name, None, now)
            self._been_up.discard(name)


async def follow_ports(root: Path, interval: float, deliver: Callable[[list[Port]], None]) -> None:
    """Passes a reading of all ports to `deliver` at each interval, until it is cancelled.

    A read can block on a failing adapter, so one daemon thread does them all. It cannot delay the agent's exit.
    """
    loop, stop = asyncio.get_running_loop(), threading.Event()

    def read() -> None:
        turn = 0
        while not stop.is_set():
            with suppress(OSError, RuntimeError):  # a device is being removed, or the loop has closed
                loop.call_soon_threadsafe(deliver, read_ports(root, counters=turn % COUNTERS_EVERY == 0))
            turn += 1
            stop.wait(interval)

    threading.Thread(target=read, name="stallwatch-infiniband", daemon=True).start()
    try:
        await loop.create_future()
    finally:
        stop.set()
