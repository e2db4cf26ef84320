"""Posts incidents, what becomes of them, and unfit nodes to a URL, and tries again until the receiver accepts them."""

import asyncio
import contextlib
import logging
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallwatch.coordinator.notify import alertmanager, payloads
from stallwatch.coordinator.notify.delivery_log import (
    OPENED,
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
from stallwatch.model.text import printable
from stallwatch.runtime.worker import Worker

log = logging.getLogger(__name__)

FIRST_RETRY_S, LAST_RETRY_S = 1.0, 300.0
GIVE_UP_S = 86400.0
REQUEST_S = 10.0
MAX_PENDING = 512  # incidents; further ones are posted after the next start
MAX_REASON_BYTES = 1024
# Statuses after which the same post cannot succeed. Other receivers' 403 and 404 may come from a proxy, for a while.
_FINAL, _FINAL_FOR_SLACK = (400, 410), (400, 403, 404, 410)

T = TypeVar("T")


class _Failure(NamedTuple):
    """Why a post was not accepted."""

    problem: str
    is_final: bool = False
    wait_s: float = 0.0  # that the receiver asks for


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
        self._is_up = True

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

    async def keep_alerts_firing(
        self, incidents: Callable[[], Iterable[IncidentRecord]], nodes: Mapping[str, Fitness]
    ) -> None:
        """Posts the open incidents and the unfit nodes again and again, as Alertmanager expects.

        With none it posts an empty list, so that a receiver that is gone is noticed before it is needed.
        """
        await self._may_start.wait()
        while True:
            await asyncio.sleep(alertmanager.REPEAT_S)
            opened, link = WebhookEvent(OPENED), self._nodes_link()
            lists = [alertmanager.for_incident(opened, x, *self._places(x.id)) for x in incidents()]
            lists += [alertmanager.for_node(node, x, "", link) for node, x in nodes.items() if x.faults]
            await self._post([alert for alerts in lists for alert in alerts], f"repeat-{time.time():.0f}")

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
        yield GaugeMetricFamily(
            "stallwatch_webhook_up", "0 if the webhook's latest post failed, otherwise 1.", self._is_up
        )

    def _places(self, incident: str) -> tuple[str | None, str]:
        """The link to an incident, if there are pages, and its folder."""
        pages = self._pages()
        return f"{pages}/incidents/{incident}" if pages else None, str(
            self._store.folder(INCIDENTS, incident).absolute()
        )

    def _nodes_link(self) -> str | None:
        return f"{pages}/nodes" if (pages := self._pages()) else None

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
        """Returns the event that was accepted, or None if the receiver never will."""
        tried: list[WebhookEvent] = []

        def compose() -> tuple[payloads.Body, str]:
            record = self._records[name]  # it may have changed since the last try
            tried[:] = [event := undelivered(record, delivered)[0]]
            return payloads.FORMATS[self._style](event, record, *self._places(name)), payloads.key(event, record)

        return tried[0] if await self._keep_trying(f"incident {name}", compose) else None

    async def _deliver_node(self, node: str, fitness: Fitness) -> None:
        key = payloads.node_key(node, fitness, time.time())
        await self._may_start.wait()
        body = partial(payloads.NODE_FORMATS[self._style], node, fitness, key, self._nodes_link())
        await self._keep_trying(f"the state of node {printable(node)}", lambda: (body(), key))
        del self._node_posts[node]

    async def _keep_trying(self, subject: str, compose: Callable[[], tuple[payloads.Body, str]]) -> bool:
        """`compose` returns a body and its key. Returns whether the receiver has accepted one within a day."""
        pause_s, waited_s = self._first_retry_s, 0.0
        while waited_s < GIVE_UP_S:
            if not (failure := await self._post(*compose())):
                return True
            if failure.is_final:
                log.error("the webhook refused %s for good (%s); check webhook_url", subject, failure.problem)
                return False
            if not waited_s:
                log.warning("the webhook did not accept %s (%s); trying again", subject, failure.problem)
            sleep_s = min(max(random.uniform(pause_s / 2, pause_s), failure.wait_s), LAST_RETRY_S)
            await asyncio.sleep(sleep_s)
            pause_s, waited_s = min(2 * pause_s, LAST_RETRY_S), waited_s + sleep_s
        log.error("gave up posting %s to the webhook", subject)
        return False

    async def _post(self, body: payloads.Body, key: str) -> _Failure | None:
        failure = await self._request(body, key)
        self._is_up = failure is None
        self._failures += not self._is_up
        return failure

    async def _request(self, body: payloads.Body, key: str) -> _Failure | None:
        headers = {"Idempotency-Key": key}
        timeout = aiohttp.ClientTimeout(total=REQUEST_S)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=self._use_proxy) as session,
                session.post(self._url, json=body, headers=headers, allow_redirects=False) as reply,
            ):
                if 200 <= reply.status < 300:
                    return None
                asked = reply.headers.get("Retry-After", "")[:6]
                reason = self._without_url((await reply.content.read(MAX_REASON_BYTES)).decode(errors="replace"))
                return _Failure(
                    f"status {reply.status}{f': {printable(reason, 200)}' if reason else ''}",
                    reply.status in (_FINAL_FOR_SLACK if self._style == "slack" else _FINAL),
                    float(asked) if asked.isdecimal() else 0.0,
                )
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
            return _Failure(type(error).__name__)

    def _without_url(self, reply: str) -> str:
        """An error page may quote the URL. Any longer word after its host could be the secret."""
        url = urlsplit(self._url)
        for word in re.findall(r"[\w.~-]{6,}", f"{url.username or ''} {url.password or ''} {url.path} {url.query}"):
            reply = reply.replace(word, "...")
        return reply.strip()

    async def _on_disk(self, call: Callable[[], T], otherwise: T) -> T:
        """A full or slow disk must not delay a post."""
        with contextlib.suppress(OSError):
            return await self.disk.run(call, BRIEF_S)
        return otherwise
