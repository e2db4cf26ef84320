"""A state folder whose disk can hang."""

import contextlib
import threading

from stallwatch.incidents.files import Store


@contextlib.contextmanager
def hanging(monkeypatch, *methods):
    """Calls to these methods of every Store block until the block ends. Yields the names of the calls that came."""
    released, calls = threading.Event(), []

    def blocking(name, method):
        def call(*arguments, **options):
            calls.append(name)
            released.wait()
            return method(*arguments, **options)

        return call

    for name in methods or ("write", "create_folder", "append_warning", "prune", "folders"):
        monkeypatch.setattr(Store, name, blocking(name, getattr(Store, name)))
    try:
        yield calls
    finally:
        released.set()
