"""Finds stored incidents for the command line and the MCP server, which may look in several state folders."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from stallwatch.incidents import files
from stallwatch.incidents.index import Index
from stallwatch.incidents.rows import Row, in_order
from stallwatch.incidents.saved import UnreadableIncident, matching


class StoredIncidents:
    """The incidents, or the snapshots, as they are on the disk now. Raises CannotRead if a folder cannot be listed.

    `resolve` and `may_write` are those of `Index`.
    """

    def __init__(
        self,
        state_folders: Iterable[Path],
        kind: str = files.INCIDENTS,
        resolve: Callable[[Path], Path] = Path,
        may_write: bool = True,
    ) -> None:
        self.rows: list[Row] = []  # oldest first, with those that were pruned
        self.unreadable: list[UnreadableIncident] = []
        self._parents: dict[str, Path] = {}
        for root in dict.fromkeys(state_folders):
            listing, parent = Index(root, kind, resolve, may_write).refresh(), root / kind
            new = [row for row in listing.rows if row.id not in self._parents]
            self.rows = sorted([*self.rows, *new], key=in_order) if self.rows else new
            self.unreadable += listing.unreadable
            self._parents.update(dict.fromkeys((row.id for row in new), parent))

    def folder_of(self, name: str) -> Path:
        return self._parents[name] / name

    def listed(self, rows: Iterable[Row]) -> list[Row | UnreadableIncident]:
        """Those of the rows that are not pruned, oldest first.

        Each unreadable incident has its place among them, so that `last` never selects an older incident instead.
        """
        damaged = [each for each in self.unreadable if files.ID.fullmatch(each.id)]
        found: list[Row | UnreadableIncident] = [*(row for row in rows if not row.is_pruned), *damaged]
        return sorted(found, key=lambda x: in_order(x if isinstance(x, Row) else Row(x.id, math.inf)))

    def matching(self, wanted: str) -> Sequence[Path]:
        """The folders of those that an id, a part of one, or 'last' selects."""
        found = matching(self.listed(self.rows), wanted)
        return [self.folder_of(each.id) if isinstance(each, Row) else each.folder for each in found]
