"""Dumps that stay on the node that made them, in the state folder's node-dumps/<id>/trace_<rank>."""

import contextlib
import logging
import time

from stallwatch.incidents.files import NODE_DUMPS, Store, dump_name, dumps_in
from stallwatch.model.cluster import Dump

log = logging.getLogger(__name__)


class NodeDumps:
    """Methods block. A name that is no incident id has no dumps."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def save(self, name: str, dumps: list[Dump]) -> None:
        try:
            for dump in dumps:
                if dump.data:
                    self._store.write(NODE_DUMPS, name, dump_name(dump.rank), dump.data)
        except (OSError, ValueError) as error:
            log.warning("cannot keep dumps in %s: %s", self._store.root, getattr(error, "strerror", None) or error)
        self.prune(name)

    def prune(self, keep: str = "") -> None:
        self._store.prune(time.time(), frozenset({keep}), (NODE_DUMPS,))

    def load(self, name: str, ranks: tuple[int, ...]) -> list[Dump]:
        dumps = []
        for rank in sorted(set(ranks).intersection(self.ranks(name))):
            try:
                dumps.append(Dump(rank, (self._store.folder(NODE_DUMPS, name) / dump_name(rank)).read_bytes()))
            except OSError as error:
                dumps.append(Dump(rank, problem=f"its node cannot read it: {error.strerror}"))
        return dumps

    def ranks(self, name: str) -> tuple[int, ...]:
        with contextlib.suppress(OSError, ValueError):
            return tuple(sorted(dumps_in(self._store.folder(NODE_DUMPS, name))))
        return ()
