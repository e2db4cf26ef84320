"""Slows down one sender that sends too much. While its reader sleeps, gRPC's flow control holds the sender back."""

from dataclasses import dataclass


@dataclass(slots=True)
class Throttle:
    """Limits one sender's rate of messages, and its share of the reader's CPU time."""

    messages_per_s: float
    busy_share: float  # applies once the sender has used one second of CPU time
    _free_at: float = float("-inf")

    def charge(self, now: float, cpu_s: float) -> float:
        """Returns the seconds to wait before reading the sender's next message."""
        cost_s = max(1 / self.messages_per_s, cpu_s / self.busy_share)
        self._free_at = max(self._free_at, now - 1 / self.busy_share) + cost_s
        return max(0.0, self._free_at - now)
