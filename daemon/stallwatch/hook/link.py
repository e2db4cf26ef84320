"""The hook's only thread, which sends heartbeats to the agent and answers its requests."""

import asyncio
import contextlib
import logging
import math
import operator
import signal
import socket
import threading
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpclib.client import Channel
from grpclib.const import Cardinality
from grpclib.exceptions import GRPCError

from stallwatch.hook import mailbox, problems, ras, stderr
from stallwatch.hook.cadence import Cadence, Timing
from stallwatch.hook.descriptors import OwnEventLoop
from stallwatch.hook.looks import LookingSelector
from stallwatch.hook.observer import Observer
from stallwatch.model.heartbeat import FromHook, Heartbeat, Hello, Inspection, InspectRank, Say, ToHook
from stallwatch.model.ras import RasStatus
from stallwatch.model.text import printable
from stallwatch.wire import codec, versions
from stallwatch.wire.endpoints import ATTACH, find_socket
from stallwatch.wire.raw import RawCodec

THREAD_NAME = "stallwatch"
RETRY_S = 1.0
AGENT_GRACE_S = 10.0  # an agent may start a little after the job, or be restarting
EXIT_REPORT_S = 1.5  # the most that a frozen agent can delay each step of an exit
MAX_MEASURING = 8  # profiles and traces at one time
_TRIES = 3  # torch may change its tables while the hook reads them
MAX_ANSWER_DELAY_S = 0.5  # an answer waits this long for its entries to become safe to read
_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_NOISY_LOGGERS = ("asyncio", "hpack.hpack", "hpack.table", "grpclib.client", "grpclib.protocol")


class Link:
    """The connection from a rank to its agent. If it fails in any way, the hook just tries again."""

    def __init__(self, observer: Observer, hello: Hello) -> None:
        self._observer = observer
        self.hello = hello
        self._cadence = Cadence(time.monotonic())
        self._news: object = None
        self._selector = LookingSelector(self._look_while_asleep)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[None] | None = None
        self._wake: asyncio.Future[None] | None = None
        self._requests: deque[InspectRank] = deque(maxlen=8)
        self._measuring: set[asyncio.Task[None]] = set()
        self._measured: list[FromHook] = []  # their answers, until they are sent
        self._may_exit = threading.Event()
        self._agent_may_answer = True  # until a try has failed: a rank can crash before this thread has connected
        self._protocol = versions.FIRST  # the agent's
        self._is_exiting = self._stopping = False
        self._printed: list[int] = []  # ids of messages that are in the log, of which the agent has not heard yet
        self._unwatched_since: float | None = time.monotonic()
        self._ras_query: asyncio.Task[RasStatus] | None = None
        self._was_watched = self._has_said_unwatched = False
        self._why_unwatched = ""
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)

    def start(self) -> None:
        for name in _NOISY_LOGGERS:
            logging.getLogger(name).addFilter(lambda record: record.threadName != THREAD_NAME)
        # The thread inherits the mask. It must not take a signal that the job has blocked in order to wait for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULT_SIGNALS)
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def update_hello(self, hello: Hello) -> None:
        """Sends a heartbeat at once, on a new stream if the hello has changed."""
        self.hello = hello
        self._call_from_other_thread(self._wake_up)

    def send_exit_report(self, request: InspectRank) -> None:
        """Waits until the agent has the report, or has turned out to be absent or frozen."""
        self._may_exit.clear()
        self._is_exiting = True
        if self._agent_may_answer:
            self._requests.append(request)
            self._call_from_other_thread(self._wake_up)
            if not self._may_exit.wait(EXIT_REPORT_S):
                self._agent_may_answer = False

    def stop(self) -> None:
        """Ends the thread. If it were inside torch while the interpreter shuts down, the process would abort."""
        self._stopping = True
        if self._task:
            self._call_from_other_thread(self._task.cancel)
        self._thread.join(EXIT_REPORT_S)
        if not self._was_watched:
            self._say_unwatched()

    def _say_unwatched(self) -> None:
        if self.hello.rank == 0 and self.hello.confirmed and self._why_unwatched and not self._has_said_unwatched:
            self._has_said_unwatched = True
            stderr.say(f"stallwatch: this job is not watched on {socket.gethostname()}: {self._why_unwatched}")

    def _call_from_other_thread(self, callback: Any) -> None:
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(callback)

    def _wake_up(self) -> None:
        if self._wake is not None and not self._wake.done():
            self._wake.set_result(None)

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # so that the agent, and `top`, can tell this thread from torch's
            Path("/proc/thread-self/comm").write_text(THREAD_NAME)
        with (
            contextlib.suppress(BaseException),
            problems.reported("running its thread"),
            contextlib.closing(OwnEventLoop(self._selector)) as loop,
        ):
            loop.set_debug(False)
            loop.set_exception_handler(lambda loop, context: None)
            asyncio.set_event_loop(loop)
            self._loop, self._task = loop, loop.create_task(self._keep_attached())
            try:
                loop.run_until_complete(self._task)
            finally:
                loop.run_until_complete(asyncio.sleep(0))  # lets the socket close

    async def _keep_attached(self) -> None:
        while not self._stopping:
            hello, path = self.hello, find_socket()
            try:
                with contextlib.closing(Channel(path=path, codec=RawCodec())) as channel:
                    async with channel.request(ATTACH, Cardinality.STREAM_STREAM, bytes, bytes) as stream:
                        await self._exchange_messages(stream, hello)
            except Exception as error:
                self._why_unwatched = printable(_explain(error, path), 400)
            if hello == self.hello:
                self._agent_may_answer = False
                self._may_exit.set()
                self._unwatched_since = self._unwatched_since or time.monotonic()
                if time.monotonic() - self._unwatched_since > AGENT_GRACE_S:
                    self._say_unwatched()
                await self._sleep(RETRY_S)

    async def _exchange_messages(self, stream: Any, hello: Hello) -> None:
        await stream.send_message(codec.encode(FromHook(hello=replace(hello, protocol=versions.PROTOCOL))))
        self._agent_may_answer, self._protocol = True, versions.FIRST
        listener = asyncio.ensure_future(self._listen(stream))
        listener.add_done_callback(lambda _: self._wake_up())
        sent: Heartbeat | None = None
        cadence = self._cadence = Cadence(time.monotonic())
        try:
            while hello == self.hello and not listener.done():
                while self._printed:
                    await stream.send_message(self._encode(FromHook(printed=self._printed.pop(0))))
                if (query := self._ras_query) and query.done():
                    self._ras_query = None
                    await stream.send_message(self._encode(FromHook(ras=query.result())))
                while self._measured:
                    await stream.send_message(self._encode(self._measured.pop(0)))
                now = self._look()
                # Only heartbeats look for signs of work, so requests must not delay them.
                if now >= cadence.send_at:
                    message, sent = self._build_message_or_report_failure(None, cadence.note_heartbeat(now), sent)
                elif self._requests and not (delay_s := self._answer_delay_s(self._requests[0])):
                    message, sent = self._build_message_or_report_failure(
                        self._requests.popleft(), cadence.timing(now), sent
                    )
                else:
                    await self._sleep(min(delay_s, cadence.send_at - now) if self._requests else None)
                    continue
                await stream.send_message(message)
        finally:
            for task in self._measuring:
                task.cancel()
            self._measured.clear()
            if listener.done() and (refusal := listener.result()):
                raise refusal
            listener.cancel()
        raise ConnectionResetError  # leaves the stream without waiting for the agent's status

    def _look(self) -> float:
        """Tells the cadence whether the rank has moved or has news. Returns the time."""
        now, cadence, observer = time.monotonic(), self._cadence, self._observer
        try:
            has_moved, news = observer.look(now), observer.news()
        except Exception:
            has_moved, news = False, None  # a heartbeat follows, and reports the failure if it lasts
        cadence.note_look(now, has_moved)
        if news != self._news:
            self._news = news
            cadence.note_news(now)
        if mailbox.outbox or self._measuring or observer.has_stuck_work:
            cadence.send_soon(now)
        return now

    def _look_while_asleep(self) -> float:
        if self._look() < self._cadence.send_at:
            return self._cadence.look_at()
        self._wake_up()
        return math.inf

    def _answer_delay_s(self, request: InspectRank) -> float:
        """An answer without entries would only be asked for again, and later."""
        delay_s = self._observer.seconds_until_readable() if request.id and request.entries and not request.force else 0
        return delay_s if delay_s <= MAX_ANSWER_DELAY_S and self._cadence.is_stopped else 0.0

    def _build_message_or_report_failure(
        self, request: InspectRank | None, timing: Timing, sent: Heartbeat | None
    ) -> tuple[bytes, Heartbeat | None]:
        """If the rank's state cannot be read, the message says so. Silence would look like a frozen rank."""
        for tries_left in reversed(range(_TRIES)):
            try:
                return self._build_message(request, timing, sent)
            except Exception as error:
                if not tries_left:
                    problems.report_failure("reading the rank's state", error)
        beat = replace(sent or Heartbeat(), problems=problems.current(), blind=True, next_in_s=timing.next_in_s)
        message = FromHook(inspection=Inspection(request.id, beat)) if request else FromHook(heartbeat=beat)
        return self._encode(message), sent

    def _encode(self, message: FromHook) -> bytes:
        return codec.encode(versions.for_peer(message, self._protocol))

    def _build_message(
        self, request: InspectRank | None, timing: Timing, sent: Heartbeat | None
    ) -> tuple[bytes, Heartbeat]:
        if request is not None:
            # The agent keeps a rank's newest dump, so one that follows the exit report must not have less in it.
            inspection = self._observer.inspect(replace(request, frames=request.frames or self._is_exiting), timing)
            return self._encode(FromHook(inspection=inspection, notes=mailbox.take())), inspection.heartbeat
        beat = to_send = self._observer.heartbeat(timing)
        # The first heartbeat on a stream always has the groups, as the agent may remember those of an earlier one.
        if sent and len(beat.groups) == len(sent.groups) and all(map(operator.is_, beat.groups, sent.groups)):
            to_send = replace(beat, groups_changed=False, groups=())
        checks = self._observer.measurements.take_checks()
        return self._encode(FromHook(heartbeat=to_send, notes=mailbox.take(), weight_checks=checks)), beat

    async def _listen(self, stream: Any) -> GRPCError | None:
        """Handles the agent's messages until the stream ends. Returns the agent's refusal, if that ended it."""
        with contextlib.suppress(Exception):
            try:
                await stream.recv_initial_metadata()
                self._unwatched_since, self._was_watched = None, True
                async for data in stream:
                    self._on_message(codec.decode(ToHook, data))
            except GRPCError as refusal:
                return refusal
        return None

    def _on_message(self, message: ToHook) -> None:
        self._protocol = message.protocol or self._protocol
        self._cadence.may_be_rare |= message.allows_long_gaps
        if message.inspect:
            self._requests.append(message.inspect)
            self._wake_up()
        if message.note:
            with problems.reported("handling a message from the agent"):
                mailbox.deliver(message.note)
        if message.say:
            self._print(message.say)
        if message.ask_ras and self.hello.nccl_ras and not self._ras_query:
            self._ras_query = asyncio.ensure_future(ras.ask())
        if (message.profile or message.trace_weights) and len(self._measuring) < MAX_MEASURING:
            task = asyncio.ensure_future(self._measure(message))
            self._measuring.add(task)
            task.add_done_callback(self._measuring.discard)
        if message.heard_last_words:
            self._may_exit.set()

    async def _measure(self, request: ToHook) -> None:
        measurements = self._observer.measurements
        with problems.reported("measuring the rank"):
            if request.profile:
                answer = FromHook(profile=await measurements.profile(request.profile, self._observer.sample))
            elif request.trace_weights:
                answer = FromHook(weight_trace=await measurements.trace(request.trace_weights))
            self._measured.append(answer)
            self._wake_up()

    def _print(self, say: Say) -> None:
        if time.time() < say.by_time and stderr.say(say.text):
            self._printed.append(say.id)
            self._wake_up()

    async def _sleep(self, seconds: float | None) -> None:
        """Without `seconds`, it looks at the rank meanwhile, and ends when a heartbeat is due."""
        loop = asyncio.get_running_loop()
        self._wake = loop.create_future()
        timer = None if seconds is None else loop.call_later(seconds, self._wake_up)
        self._selector.look_at = math.inf if timer else self._cadence.look_at()
        try:
            await self._wake
        finally:
            self._selector.look_at = math.inf
            if timer:
                timer.cancel()


def _explain(error: Exception, path: str) -> str:
    """Why the agent does not watch this rank, and what to do about it."""
    if isinstance(error, GRPCError):
        return f"the agent has refused it: {error.message}"
    if isinstance(error, PermissionError):
        return f"this user may not open {path}. Check the permissions of that socket and its folder."
    return (
        f"no agent answers at {path}. Start the job with `stallwatch run --`, or start `stallwatch agent` on this "
        "node. If the agent has another socket, name it in STALLWATCH_SOCKET."
    )
