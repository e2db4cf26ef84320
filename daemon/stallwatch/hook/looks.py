"""The cheapest reading of a rank, a look: whether any of its counters has changed."""

import math
import selectors
import time
from collections.abc import Callable
from typing import Any

from stallwatch.hook.calls import CallLog

_Key = tuple[str, Any]  # a group's name and a device. The group itself must not be kept alive.


class LookingSelector(selectors.PollSelector):
    """Takes looks while the event loop waits. A timer of the loop would double the cost of each."""

    def __init__(self, look: Callable[[], float]) -> None:
        """`look` returns the time of the next one, or infinity if it has given the loop something to do."""
        super().__init__()
        self._look = look
        self.look_at = math.inf

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ends_at = math.inf if timeout is None else time.monotonic() + timeout
        while self.look_at < ends_at:
            if events := super().select(self.look_at - time.monotonic()):
                return events
            self.look_at = self._look()
            if self.look_at == math.inf:
                return []
        return super().select(None if timeout is None else ends_at - time.monotonic())


class Counters:
    """A rank may have hundreds of groups. While the one that moved last keeps moving, no other is read."""

    def __init__(self, c10d: Any, calls: CallLog) -> None:
        self._c10d, self._calls = c10d, calls
        self._seen: dict[_Key, int] = {}  # by the last look
        self._busy: _Key = "", None
        self._transfers = 0

    def have_changed(self) -> bool:
        before, self._seen = self._seen, {}
        transfers, self._transfers = self._transfers, self._calls.transfers
        if transfers != self._transfers:
            return True
        groups = tuple(self._c10d._world.pg_names.items())
        for group, name in groups:
            if name == self._busy[0] and self._has_changed(group, self._busy, before):
                return True
        keys = ((group, (name, device)) for group, name in groups for device in group._device_types)
        changed = [key for group, key in keys if self._has_changed(group, key, before)]
        self._busy = changed[0] if changed else self._busy
        return bool(changed)

    def _has_changed(self, group: Any, key: _Key, before: dict[_Key, int]) -> bool:
        try:
            issued = self._seen[key] = group._get_backend(key[1])._get_sequence_number_for_group()
        except Exception:
            return False  # the backend has no counter, or the group is being destroyed
        return bool(issued != before.get(key, issued))
