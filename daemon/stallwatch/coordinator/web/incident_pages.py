"""The list of incidents, and the page, the report and the archive of one incident or snapshot."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.web.rendering import render, render_part
from stallwatch.coordinator.web.visible import DISK_HANGS, READ_S, visible_incidents, visible_record
from stallwatch.incidents import files
from stallwatch.incidents.archive import zip_pieces
from stallwatch.incidents.filters import BadFilter, Filter
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.rows import row_of
from stallwatch.incidents.sums import total
from stallwatch.model.vocabulary import Cause
from stallwatch.runtime.worker import Worker, WorkerBusy

PIECE_S = 60.0
_NOT_FOUND = "There is no such incident or snapshot, or it was deleted to make room."

T = TypeVar("T")


class IncidentPages:
    """The handlers of those pages."""

    def __init__(self, coordinator: Coordinator, disk: Worker) -> None:
        self._coordinator, self._repository, self._disk = coordinator, coordinator.incidents.repository, disk

    def routes(self) -> list[web.RouteDef]:
        handlers = {"": self._page, "/report": self._report, "/archive": self._archive}
        return [
            web.get("/incidents", self._list),
            *(
                web.get(f"/{kind}/{{incident}}{part}", partial(handler, kind))
                for kind in (files.INCIDENTS, files.SNAPSHOTS)
                for part, handler in handlers.items()
            ),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        past, causes = self._coordinator.past, [cause.value for cause in Cause]
        try:
            wanted = Filter.parse(request.query)
        except BadFilter as error:
            return render(request, "incidents", status=400, mistake=str(error), causes=causes)
        await past.refresh()
        rows = await visible_incidents(self._coordinator, wanted)
        whole = await asyncio.to_thread(total, rows)
        return render(request, "incidents", rows[::-1], seen=rows, total=whole, causes=causes, problem=past.problem)

    async def _page(self, kind: str, request: web.Request) -> web.Response:
        if not (found := await self._find(kind, request)):
            return render(request, "gone", status=404, what=_NOT_FOUND)
        record, folder = found
        held: tuple[bool, bool, int] | None = None
        with contextlib.suppress(OSError):
            held = await self._disk.run(partial(_held_in, folder), READ_S)
        has_folder, has_report, dumps = held or (False, False, 0)
        await self._coordinator.past.refresh()
        same = await visible_incidents(self._coordinator, Filter(bug=record.fingerprint)) if record.fingerprint else []
        return render(
            request,
            "incident",
            incident=record,
            row=row_of(record).as_of(time.time()),
            same=same,
            folder=str(folder),
            disk_hangs=held is None,
            is_saving=record.id in self._repository.pending,
            has_folder=has_folder,
            has_report=has_report,
            dumps=dumps,
        )

    async def _report(self, kind: str, request: web.Request) -> web.Response:
        if not (found := await self._find(kind, request)):
            return render(request, "gone", status=404, what=_NOT_FOUND)
        record, folder = found
        try:
            page = await self._read((folder / files.REPORT).read_bytes)
        except OSError:
            return render(request, "gone", status=404, what="It has no report.")
        # The file was written once. The way back to the site, and what has happened since, are added here.
        banner = render_part(request, "report_banner", kind=kind, row=row_of(record).as_of(time.time()))
        page = page.replace(b"<body>", b"<body>" + banner.encode(), 1)
        return web.Response(body=page, content_type="text/html", charset="utf-8")

    async def _archive(self, kind: str, request: web.Request) -> web.StreamResponse:
        found = await self._find(kind, request)
        if not found or not await self._read(found[1].is_dir):
            return render(request, "gone", status=404, what=_NOT_FOUND)
        # The name has only the id, whose form is fixed. A job's own name could be anything.
        name = f'attachment; filename="stallwatch-{found[1].name}.zip"'
        response = web.StreamResponse(headers={"Content-Type": "application/zip", "Content-Disposition": name})
        await response.prepare(request)
        if request.method == "HEAD":
            return response
        pieces = zip_pieces(found[1])
        try:
            while (piece := await self._disk.run(lambda: next(pieces, None), PIECE_S)) is not None:
                await response.write(piece)
        except OSError:
            if request.transport:
                request.transport.abort()  # so that the client does not take a part for the whole
        return response

    async def _find(self, kind: str, request: web.Request) -> tuple[IncidentRecord, Path] | None:
        name = request.match_info["incident"]
        record = await visible_record(self._coordinator, self._disk, kind, name)
        return (record, self._repository.store.folder(kind, name).absolute()) if record else None

    async def _read(self, call: Callable[[], T]) -> T:
        try:
            return await self._disk.run(call, READ_S)
        except WorkerBusy:
            raise web.HTTPServiceUnavailable(text=DISK_HANGS) from None


def _held_in(folder: Path) -> tuple[bool, bool, int]:
    """Whether the folder exists, whether it has a report, and how many dumps it has."""
    return folder.is_dir(), (folder / files.REPORT).is_file(), len(files.dumps_in(folder / files.DUMPS))
