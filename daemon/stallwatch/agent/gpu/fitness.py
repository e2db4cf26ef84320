"""Remembers the faults that make this node unfit: until the GPU is reset, the node reboots, or an operator clears them.

An Xid is reported only once, so the faults are kept in a file, with the id of the boot. Deleting the file clears them.
"""

import json
import logging
import time
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from urllib.parse import quote

from pydantic import TypeAdapter

from stallwatch.agent.gpu.device import Gpu
from stallwatch.agent.gpu.problems import Problem
from stallwatch.agent.ranks.process import boot_id
from stallwatch.incidents.files import write_atomically
from stallwatch.model.fitness import MAX_FAULTS, NodeFault
from stallwatch.model.text import printable
from stallwatch.runtime.worker import Worker

log = logging.getLogger(__name__)

SUFFIX = ".faults.json"
DISK_S = 5.0
_ENDS_WITH_RESET = ("lost", "needs_recovery")  # once the driver stops reporting one of these, the GPU has been reset
_NEEDS_A_BASELINE = "nvlink_down"  # only the agent that saw the link up can tell that it is back


def faults_file(folder: Path, node: str) -> Path:
    """Several nodes may share the folder."""
    return folder.absolute() / f"{quote(node, safe='')[:200]}{SUFFIX}"


def read_faults(file: Path) -> tuple[NodeFault, ...]:
    """The faults that were saved since the last boot. Raises OSError, or ValueError if the file is damaged."""
    try:
        saved = TypeAdapter(dict[str, tuple[NodeFault, ...]]).validate_json(file.read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except ValueError:
        raise ValueError(f"{file} is damaged") from None
    return saved.get(boot_id(), ())[:MAX_FAULTS]


def _write_faults(file: Path, faults: tuple[NodeFault, ...]) -> None:
    if faults:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps({boot_id(): list(map(asdict, faults))}, indent=1).encode(), durable=True)
    else:
        file.unlink(missing_ok=True)


def is_of(fault: NodeFault, gpu: Gpu | None) -> bool:
    """None stands for the node itself."""
    if gpu is None:
        return not (fault.gpu_uuid or fault.gpu_bus_id)
    return bool((gpu.uuid and gpu.uuid == fault.gpu_uuid) or (gpu.bus_id and gpu.bus_id == fault.gpu_bus_id))


class FaultMemory:
    """The node's faults that need service. Without a file, they last only as long as the agent."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.faults: tuple[NodeFault, ...] = ()
        self.is_loaded = file is None
        self._saved: tuple[NodeFault, ...] = ()
        self._inherited: tuple[NodeFault, ...] = ()
        self._disk = Worker("disk_node_faults")
        self._has_complained = False

    def update(self, gpu: Gpu | None, problems: Iterable[Problem], now: float) -> None:
        """Takes the present problems of one GPU, or of the node."""
        present = {problem.name: problem for problem in problems if problem.symptom.service}
        if gpu and gpu.values(now):
            conditions = gpu.conditions(now)
            over = [x for x in self.faults if is_of(x, gpu) and x.is_condition and x.name not in conditions]
            if any(fault.name in _ENDS_WITH_RESET for fault in over):
                over = [fault for fault in self.faults if is_of(fault, gpu) and fault.name not in present]
            else:
                over = [x for x in over if not (x.name == _NEEDS_A_BASELINE and x in self._inherited)]
            self.faults = tuple(fault for fault in self.faults if fault not in over)
        known = {fault.name for fault in self.faults if is_of(fault, gpu)}
        new = [_fault(gpu, problem, now) for name, problem in present.items() if name not in known]
        self.faults = (*self.faults, *new)[:MAX_FAULTS]

    async def synchronise(self) -> bool:
        """Loads the file at first, and then keeps it up to date. Returns whether an operator has deleted it."""
        if (file := self.file) is None:
            return False
        try:
            return await self._synchronise(file)
        except (OSError, ValueError) as error:
            if not self._has_complained:
                log.warning("the node's faults may not outlast this agent: %s", printable(str(error)))
            self._has_complained = True
            return False
        finally:
            self.is_loaded = True

    async def _synchronise(self, file: Path) -> bool:
        if not self.is_loaded:
            self.faults = self._saved = self._inherited = await self._disk.run(partial(read_faults, file), DISK_S)
        elif self._saved and not await self._disk.run(file.exists, DISK_S):
            log.info("the node's faults have been cleared")
            self.faults, self._saved = tuple(x for x in self.faults if x not in self._saved), ()
            return True
        if (faults := self.faults) != self._saved:
            await self._disk.run(partial(_write_faults, file, faults), DISK_S)
            self._saved = faults
        return False


def _fault(gpu: Gpu | None, problem: Problem, now: float) -> NodeFault:
    symptom = problem.symptom
    assert symptom.service
    if gpu is None:
        subject, uuid, bus_id, is_condition = "The node", "", "", False
    else:
        subject = f"GPU {gpu.index if gpu.index >= 0 else gpu.bus_id} {gpu.uuid}".strip()
        uuid, bus_id, is_condition = gpu.uuid, gpu.bus_id, problem.name in gpu.conditions(now)
    description, since = f"{subject} {symptom.what}; {symptom.action}.", round(time.time() - (now - problem.at), 3)
    return NodeFault(problem.name, symptom.service, description, since, uuid, bus_id, is_condition)
