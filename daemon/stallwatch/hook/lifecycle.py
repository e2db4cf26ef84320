"""Follows a process from `import torch` to its exit, and starts the link once it is known to be a rank."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from dataclasses import replace
from types import FrameType
from typing import Any

from stallwatch.hook import identity, job_settings, loaders, mailbox, problems, server, stderr
from stallwatch.hook.backends.recorder import turn_buffer_on
from stallwatch.hook.calls import CallLog
from stallwatch.hook.link import Link
from stallwatch.hook.observer import Observer
from stallwatch.hook.taps import Listener, tap
from stallwatch.model.heartbeat import Hello, InspectRank
from stallwatch.runtime.headroom import Need

_installed: list["_Hook"] = []
_inherited: list[Link] = []  # kept in a forked child: collecting one would unregister the parent's sockets


def install() -> None:
    torch = sys.modules["torch"]
    if not _installed and torch.distributed.is_available():
        _installed.append(_Hook(torch))


def is_installed() -> bool:
    return bool(_installed)


class _Hook:
    """The hook in one process. It learns what the job does by wrapping a few of torch's private helpers."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._c10d = torch.distributed.distributed_c10d
        self._observer: Observer | None = None
        self._link: Link | None = None
        self._server_fd: int | None = None
        self._last_counts: object = None
        self._has_introduced_itself = False
        self._launched = identity.from_environment()
        self._calls = CallLog(self._c10d)
        self._missing_taps = self._set_taps()
        self._watch_spawned_functions()
        with contextlib.suppress(AttributeError):
            loaders.watch(torch)
        os.register_at_fork(after_in_child=self._on_fork)
        # The first runs before Python waits for other threads; the second after the user's exit handlers.
        threading._register_atexit(self._on_shutdown)  # type: ignore[attr-defined]
        atexit.register(self._on_last_exit_handler)
        if self._launched:
            self._start_as_rank(self._launched)

    def _set_taps(self) -> list[str]:
        """Wraps the helpers, and returns the names of those that this torch lacks."""
        listeners: dict[str, Listener] = {
            "_process_group_name": self._on_naming,
            "_update_default_pg": self._on_default_group,
            "_get_split_source": self._calls.note_split_source,
            "_check_p2p_op_list": self._calls.note_batch,
            "_canonicalize_group_rank": self._calls.note_peer,
        }
        missing = [name for name, listener in listeners.items() if not tap(self._c10d, name, listener)]
        self._calls.names = None if "_process_group_name" in missing else set()
        return missing

    def _start_as_rank(self, hello: Hello) -> Observer | None:
        """Returns None if the job is too near its limit of threads."""
        shortage = "" if self._link else Need(identity.ranks_on_node(), 0).shortage()
        if hello.rank == 0 and not self._has_introduced_itself:
            self._has_introduced_itself = True
            for complaint in [f"this job is not watched: {shortage}"] if shortage else job_settings.read().complaints:
                stderr.say(f"stallwatch: {complaint}")
        if shortage:
            return None
        if hello.confirmed and self._server_fd is None:
            self._server_fd = server.start(self._torch._C._distributed_c10d)
        hello = replace(hello, server_fd=-1 if self._server_fd is None else self._server_fd)
        if self._observer is None or self._link is None:
            if self._missing_taps:
                problems.report(f"this torch has no {' or '.join(self._missing_taps)}; some waits will not be seen")
            self._observer = Observer(self._torch, self._calls, is_blind="_update_default_pg" in self._missing_taps)
            self._observer.measurements.start()
            self._link = Link(self._observer, hello)
            self._link.start()
        else:
            self._link.update_hello(hello)
        return self._observer

    def _on_naming(self, caller: FrameType, arguments: tuple[Any, ...], name: str) -> None:
        self._calls.note_name(caller, arguments[0], name)
        # This is done as late as possible, so that a buffer size that the script sets is kept.
        turn_buffer_on(self._torch._C._distributed_c10d)
        if caller.f_code.co_name == "init_process_group":
            names = caller.f_locals
            if hello := identity.from_init(names, names["rank"], names["world_size"], self._launched):
                self._start_as_rank(hello)
        elif self._observer:
            self._observer.note_new_group(caller)

    def _on_default_group(self, caller: FrameType, arguments: tuple[Any, ...], _: None) -> None:
        if (group := arguments[0]) is None:
            if self._observer:
                self._observer.note_destroy(caller)
        elif caller.f_code.co_name == "init_process_group":
            hello = self._link.hello if self._link else None
            if hello is None or (hello.rank, hello.world_size) != (group.rank(), group.size()):
                hello = identity.from_init(caller.f_locals, group.rank(), group.size(), self._launched)
            if hello and (observer := self._start_as_rank(identity.confirmed(hello))):
                observer.note_init(group.rank())

    def _watch_spawned_functions(self) -> None:
        """Records a rank's exception under mp.spawn, which catches it before the interpreter can see it."""
        spawn: Any = sys.modules.get("torch.multiprocessing.spawn")
        if not hasattr(spawn, "_wrap"):
            return
        wrap = spawn._wrap

        @functools.wraps(wrap)
        def _wrap(*arguments: Any, **keywords: Any) -> Any:
            try:
                return wrap(*arguments, **keywords)
            except SystemExit as end:
                if self._observer:
                    with problems.reported("noting an exception"):
                        self._observer.note_failure(end.__context__, uncaught=True)
                raise

        spawn._wrap = _wrap

    def _on_fork(self) -> None:
        if self._observer and self._link:
            self._observer.signals.detach()
            self._observer.measurements.stop()
            _inherited.append(self._link)
        self._observer = self._link = self._launched = self._server_fd = None
        mailbox.outbox.clear()

    def _on_shutdown(self) -> None:
        with problems.reported("reporting the exit"):
            if self._observer and self._link:
                self._observer.note_exit()
                self._send_exit_report(self._observer, self._link)

    def _on_last_exit_handler(self) -> None:
        with problems.reported("reporting the exit"):
            if self._observer and self._link:
                try:
                    if mailbox.outbox or self._observer.counts() != self._last_counts:
                        self._send_exit_report(self._observer, self._link)
                finally:
                    self._link.stop()

    def _send_exit_report(self, observer: Observer, link: Link) -> None:
        self._last_counts = observer.counts()
        link.send_exit_report(InspectRank(entries=True, frames=True))
