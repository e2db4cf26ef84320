"""Remembers how long a job has waited at each place in its code, and then gone on."""

MAX_SITES = 256


class Rhythm:
    """The longest wait that ended by itself, for each site. The ranks of one job on a node share one."""

    def __init__(self) -> None:
        self._longest_s: dict[int, float] = {}

    def note_wait(self, site: int, seconds: float) -> None:
        if seconds > self._longest_s.get(site, 0.0):
            self._longest_s[site] = seconds
            if len(self._longest_s) > MAX_SITES:
                del self._longest_s[min(self._longest_s, key=self._longest_s.__getitem__)]

    def usual_s(self, site: int) -> float:
        return self._longest_s.get(site, 0.0)
