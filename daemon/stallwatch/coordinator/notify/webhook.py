"""Posts incidents, what becomes of them, and unfit nodes to a URL, and tries again until the receiver accepts them."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import aiohttp
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallwatch.coordinator.notify import payloads
from stallwatch.coordinator.notify.delivery_log import (
    RESOLVED,
    DeliveryLog,
    WebhookEvent,
    find_undelivered,
    undelivered,
)
from stallwatch.coordinator.notify.listener import Listener
from stallwatch.incidents.files import INCIDENTS, Store
from stallwatch.incidents.record import ActionRecord, IncidentRecord
from stallwatch.incidents.repository import BRIEF_S
from stallwatch.model.fitness import Fitness
from stallwatch.model.incident import Document
from stallwatch.model.text import printable
from stallwatch.runtime.worker import Worker

log = logging.getLogger(__name__)

FIRST_RETRY_S, LAST_RETRY_S = 1.0, 300.0
GIVE_UP_S = 86400.0
REQUEST_S = 10.0
MAX_PENDING = 512  # incidents; further ones are posted after the next start

T = TypeVar("T")


class Webhook(Listener):
    """The listener behind the `webhook_url` setting. The URL is a secret, so it is never logged.

    `pages` returns the address of the web pages for links, or '' if they have none.
    """

    def __init__(
        self,
        url: str,
        style: str,
        store: Store,
        pages: Callable[[], str],
        use_proxy: bool = False,
        first_retry_s: float = FIRST_RETRY_S,
    ) -> None:
        self.disk = Worker("disk_webhook_log", threads=2)
        self._url, self._style, self._store, self._pages = url, style, store, pages
        self._use_proxy, self._first_retry_s = use_proxy, first_retry_s
        self._pending: dict[str, asyncio.Task[None]] = {}
        self._records: dict[str, IncidentRecord] = {}
        self._delivered: dict[str, set[str]] = {}  # in case the disk has not kept it
        self._inherited: set[str] = set()  # pending incidents that only an earlier process has seen happen
        self._node_posts: dict[str, asyncio.Task[None]] = {}
        self._may_start = asyncio.Event()
        self._failures = 0

    async def load(self, owns_folder: bool) -> None:
        """Queues what an earlier process did not deliver.

        Call it before the incidents are loaded. That removes `pending.json`, which may be the only sign of it.
        """
        for record in await self.disk.run(partial(find_undelivered, self._store, time.time() - GIVE_UP_S, owns_folder)):
            if record.id not in self._delivered:
                is_ours = record.id in self._pending
                self.on_incident(record)
                if not is_ours and record.id in self._pending:
                    self._inherited.add(record.id)

    def start(self) -> None:
        """Call it once the address of the pages is known."""
        self._may_start.set()

    def on_incident(self, record: IncidentRecord) -> None:
        self._inherited.discard(record.id)
        if record.id in self._pending or len(self._pending) < MAX_PENDING:
            self._records[record.id] = record
            if record.id not in self._pending:
                self._pending[record.id] = asyncio.create_task(self._deliver_all(record.id))
        else:
            with contextlib.suppress(OSError):
                self.disk.submit(DeliveryLog(self._store, record.id).mark_pending)

    def on_action(self, record: IncidentRecord, action: ActionRecord) -> None:
        if action == record.ending:
            self.on_incident(record)

    def on_node(self, node: str, fitness: Fitness, was_unfit: bool) -> None:
        """Only a node's latest state is posted. Its agent keeps that, so it needs no delivery log."""
        if (fitness.faults or was_unfit) and (node in self._node_posts or len(self._node_posts) < MAX_PENDING):
            if earlier := self._node_posts.get(node):
                earlier.cancel()
            self._node_posts[node] = asyncio.create_task(self._deliver_node(node, fitness))

    def on_resolved(self, record: IncidentRecord) -> None:
        self.on_incident(record)

    async def close(self, deadline_s: float) -> None:
        """Waits for the pending posts. Those of earlier processes get a tenth of the time, as they can wait longer."""
        try:
            if self._posts and self._may_start.is_set():
                await asyncio.wait(self._posts, timeout=deadline_s / 10)
                if ours := [task for name, task in self._pending.items() if name not in self._inherited]:
                    await asyncio.wait(ours, timeout=deadline_s * 9 / 10)
        finally:
            for task in self._posts:
                task.cancel()

    @property
    def _posts(self) -> list[asyncio.Task[None]]:
        return [*self._pending.values(), *self._node_posts.values()]

    def collect(self) -> Iterator[Metric]:
        pending, failures = "Incidents that the webhook has yet to deliver.", "Posts that the receiver did not accept."
        yield GaugeMetricFamily("stallwatch_webhook_pending", pending, len(self._pending))
        yield CounterMetricFamily("stallwatch_webhook_failures", failures, self._failures)

    async def _deliver_all(self, name: str) -> None:
        delivery_log = DeliveryLog(self._store, name)
        delivered = self._delivered.setdefault(name, set())
        try:
            on_disk: set[str] | None = await self._on_disk(delivery_log.claim, set[str]())
            if on_disk is None:
                return  # another process that shares the state folder is delivering it
            delivered |= on_disk
            await self._may_start.wait()
            while undelivered(self._records[name], delivered) and (event := await self._deliver_next(name, delivered)):
                delivered.add(str(event))
                await self._on_disk(partial(delivery_log.add, event), None)
        finally:
            delivery_log.release()
            del self._pending[name], self._records[name]
            self._inherited.discard(name)
            if RESOLVED in delivered or len(self._delivered) > 8 * MAX_PENDING:
                del self._delivered[name]

    async def _deliver_next(self, name: str, delivered: set[str]) -> WebhookEvent | None:
        """Returns the event that was accepted, or None after a day of tries."""
        tried: list[WebhookEvent] = []

        def compose() -> tuple[Document, str]:
            record = self._records[name]  # it may have changed since the last try
            tried[:] = [event := undelivered(record, delivered)[0]]
            pages, folder = self._pages(), str(self._store.folder(INCIDENTS, name).absolute())
            body = payloads.FORMATS[self._style](event, record, f"{pages}/incidents/{name}" if pages else None, folder)
            return body, payloads.key(event, record)

        return tried[0] if await self._keep_trying(f"incident {name}", compose) else None

    async def _deliver_node(self, node: str, fitness: Fitness) -> None:
        key = payloads.node_key(node, fitness, time.time())
        await self._may_start.wait()
        pages = self._pages()
        body = payloads.NODE_FORMATS[self._style](node, fitness, key, f"{pages}/nodes" if pages else None)
        await self._keep_trying(f"the state of node {printable(node)}", lambda: (body, key))
        del self._node_posts[node]

    async def _keep_trying(self, subject: str, compose: Callable[[], tuple[Document, str]]) -> bool:
        """`compose` returns a body and its key. Returns whether the receiver has accepted one within a day."""
        pause_s, waited_s = self._first_retry_s, 0.0
        while waited_s < GIVE_UP_S:
            problem, asked_s = await self._post(*compose())
            if not problem:
                return True
            self._failures += 1
            if not waited_s:
                log.warning("the webhook did not accept %s (%s); trying again", subject, problem)
            sleep_s = min(max(random.uniform(pause_s / 2, pause_s), asked_s), LAST_RETRY_S)
            await asyncio.sleep(sleep_s)
            pause_s, waited_s = min(2 * pause_s, LAST_RETRY_S), waited_s + sleep_s
        log.error("gave up posting %s to the webhook", subject)
        return False

    async def _post(self, body: Document, key: str) -> tuple[str, float]:
        """Returns what went wrong, if anything, and how long the receiver asks us to wait."""
        headers = {"Idempotency-Key": key}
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

    async def _on_disk(self, call: Callable[[], T], otherwise: T) -> T:
        """A full or slow disk must not delay a post."""
        with contextlib.suppress(OSError):
            return await self.disk.run(call, BRIEF_S)
        return otherwise
