"""Posts each incident and its resolution, in order, until the receiver has taken them."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import aiohttp
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallwatch.coordinator.incidents import JOURNAL_S, Listener
from stallwatch.coordinator.notify import payloads as announcements
from stallwatch.coordinator.notify.delivery_log import DeliveryLog, undelivered, unsettled
from stallwatch.incidents.files import INCIDENTS, Store
from stallwatch.model.incident import RESOLVED, Document

log = logging.getLogger(__name__)

FIRST_RETRY_S, LAST_RETRY_S = 1.0, 300.0
GIVE_UP_S = 86400.0
REQUEST_S = 10.0
MAX_PENDING = 512  # incidents; the rest are taken up at the next start

T = TypeVar("T")


class Webhook(Listener):
    """The URL is a secret, so it is never logged. `pages` gives the address of the pages, or '' if there is none."""

    def __init__(
        self,
        url: str,
        style: str,
        store: Store,
        pages: Callable[[], str],
        use_proxy: bool = False,
        first_retry_s: float = FIRST_RETRY_S,
    ) -> None:
        self._url, self._style, self._store, self._pages = url, style, store, pages
        self._use_proxy, self._first_retry_s = use_proxy, first_retry_s
        self._pending: dict[str, asyncio.Task[None]] = {}
        self._documents: dict[str, Document] = {}
        self._delivered: dict[str, set[str]] = {}  # in case the disk has not kept it
        self._may_start = asyncio.Event()
        self._failures = 0

    def recover(self, owns_folder: bool) -> None:
        """Call it before the incidents are recovered, which removes the sign that one was never announced."""
        for document in unsettled(self._store, time.time() - GIVE_UP_S, owns_folder):
            self.on_incident(document)

    def start(self) -> None:
        """Once the address of the pages is known."""
        self._may_start.set()

    def on_incident(self, document: Document) -> None:
        name = document["id"]
        if name in self._pending or len(self._pending) < MAX_PENDING:
            self._documents[name] = document
            if name not in self._pending:
                self._pending[name] = asyncio.create_task(self._settle(name))
        else:
            asyncio.get_running_loop().run_in_executor(None, DeliveryLog(self._store, name).note_debt)

    def on_resolved(self, document: Document) -> None:
        self.on_incident(document)

    async def close(self, deadline_s: float) -> None:
        if self._pending and self._may_start.is_set():
            await asyncio.wait(list(self._pending.values()), timeout=deadline_s)
        for task in list(self._pending.values()):
            task.cancel()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("stallwatch_webhook_pending", "Incidents yet to be announced.", len(self._pending))
        yield CounterMetricFamily("stallwatch_webhook_failures", "Posts that were not accepted.", self._failures)

    async def _settle(self, name: str) -> None:
        receipts = DeliveryLog(self._store, name)
        delivered = self._delivered.setdefault(name, set())
        try:
            on_disk: set[str] | None = await _briefly(receipts.claim, set[str]())
            if on_disk is None:
                return  # another process that shares the state folder is at it
            delivered |= on_disk
            await self._may_start.wait()
            while events := undelivered(self._documents[name], delivered):
                if not await self._deliver(events[0], name):
                    return
                delivered.add(events[0])
                await _briefly(lambda: receipts.add(events[0]), None)
        finally:
            receipts.release()
            del self._pending[name], self._documents[name]
            if RESOLVED in delivered or len(self._delivered) > 8 * MAX_PENDING:
                del self._delivered[name]

    async def _deliver(self, event: str, name: str) -> bool:
        pause_s, waited_s = self._first_retry_s, 0.0
        while waited_s < GIVE_UP_S:
            problem, asked_s = await self._post(event, self._documents[name])
            if not problem:
                return True
            self._failures += 1
            if not waited_s:
                log.warning("the webhook did not take incident %s (%s); trying again", name, problem)
            sleep_s = min(max(random.uniform(pause_s / 2, pause_s), asked_s), LAST_RETRY_S)
            await asyncio.sleep(sleep_s)
            pause_s, waited_s = min(2 * pause_s, LAST_RETRY_S), waited_s + sleep_s
        log.error("gave up announcing incident %s", name)
        return False

    async def _post(self, event: str, document: Document) -> tuple[str, float]:
        """Returns what went wrong, if anything, and how long the receiver asks us to wait."""
        pages, name = self._pages(), document["id"]
        folder = str(self._store.folder(INCIDENTS, name).absolute())
        compose = announcements.for_slack if self._style == "slack" else announcements.generic
        body = compose(event, document, f"{pages}/incidents/{name}" if pages else None, folder)
        headers = {"Idempotency-Key": announcements.key(event, document)}
        timeout = aiohttp.ClientTimeout(total=REQUEST_S)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=self._use_proxy) as session,
                session.post(self._url, json=body, headers=headers, allow_redirects=False) as reply,
            ):
                asked = reply.headers.get("Retry-After", "")[:6]
                problem = "" if 200 <= reply.status < 300 else f"status {reply.status}"
                return problem, float(asked) if asked.isdecimal() else 0.0
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
            return type(error).__name__, 0.0


async def _briefly(work: Callable[[], T], otherwise: T) -> T:
    """A full or slow disk must not hold back an announcement."""
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        return await asyncio.wait_for(asyncio.to_thread(work), JOURNAL_S)
    return otherwise
