"""This rank's process groups, from torch's tables. It keeps no reference that would delay a group's destruction."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stallwatch.hook import problems
from stallwatch.hook.backends import name_of, open_backend
from stallwatch.hook.backends.base import Backend, GroupReading
from stallwatch.hook.calls import CallLog
from stallwatch.model.backends import NEWEST_TESTED_TORCH, TRAITS
from stallwatch.model.collectives import Group
from stallwatch.model.ranks import Members


class GroupTable:
    """Lists this rank's process groups, and reads each one's counter through its backend."""

    def __init__(self, torch: Any, calls: CallLog) -> None:
        self._torch, self._calls = torch, calls
        self._c10d = torch.distributed.distributed_c10d
        self._known: dict[tuple[str, str], Group] = {}
        self._rank = 0
        self._backends: dict[str, Backend] = {}
        major, minor = NEWEST_TESTED_TORCH
        self._is_untested = tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED_TORCH
        if self._is_untested:
            problems.report(
                f"torch {torch.__version__} is newer than {major}.{minor}, the last that was tested; hangs are still "
                "reported, but only after stall_after, and not as proven"
            )

    @property
    def created(self) -> int:
        return int(self._c10d._world.group_count)

    def begin_world(self, rank: int) -> None:
        self._known, self._rank = {}, rank
        for backend in self._backends.values():
            backend.forget()

    def backend(self, name: str) -> Backend:
        if name not in self._backends:
            self._backends[name] = backend = open_backend(self._torch, name)
            if not backend.is_recorded:
                problems.report(f"no Flight Recorder for {name} here; using stacks only")
            elif name not in TRAITS:
                problems.report(f"the backend {name} is not supported; hangs in it may be missed, and none is proven")
        return self._backends[name]

    def read(self, with_errors: bool = False) -> list[GroupReading]:
        readings = [
            self.backend(group.backend).read_group(implementation, group, with_errors)
            for process_group in tuple(self._c10d._world.pg_names)
            for implementation, group in self._parts_of(process_group)
        ]
        self._known = {(each.group.name, each.group.backend): each.group for each in readings}
        return readings

    def find(self, name: str, on_cpu: bool) -> Group | None:
        """As of the last reading: the part of a group that takes tensors of that device."""
        parts = [group for (known, _), group in self._known.items() if known == name]
        return next((group for group in parts if group.on_host == on_cpu), parts[0] if parts else None)

    def _parts_of(self, process_group: Any) -> Iterator[tuple[Any, Group]]:
        """Torch's object and our Group for each of its backends. There are none while it is being made or destroyed."""
        world = self._c10d._world
        name, ranks = world.pg_names.get(process_group), world.pg_group_ranks.get(process_group)
        if name is None or (ranks is None and not self._is_foreign(process_group, name)):
            return
        seen = set()
        for device in process_group._device_types:
            implementation = process_group._get_backend(device)
            implementation = getattr(implementation, "wrapped_pg", implementation)
            backend = name_of(implementation)
            if backend not in seen:
                seen.add(backend)
                group = self._known.get((name, backend)) or self._describe(process_group, name, backend, ranks)
                timeout_s = _timeout_s(implementation)
                yield implementation, group if group.timeout_s == timeout_s else replace(group, timeout_s=timeout_s)

    def _is_foreign(self, process_group: Any, name: str) -> bool:
        """Whether the group was built by hand, as one to an inference engine is. Its members may be in other jobs."""
        names = self._calls.names
        return names is not None and name not in names and process_group is not self._c10d._world.default_pg

    def _describe(self, process_group: Any, name: str, backend: str, ranks: Any) -> Group:
        foreign = self._is_foreign(process_group, name)
        members = Members.of([self._rank] if foreign else sorted(ranks, key=ranks.get))
        description = getattr(process_group, "group_desc", "")
        return Group(name, backend, members, description, foreign=foreign, untested_torch=self._is_untested)


def _timeout_s(implementation: Any) -> float:
    try:
        return float(implementation.options._timeout.total_seconds())
    except Exception:
        return 0.0
