"""A TCP proxy on loopback whose link can be cut."""

import contextlib
import socket
import socketserver
import threading


class Proxy(socketserver.ThreadingTCPServer):
    """Passes connections on to a port. `address` is where it listens."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.address, self._port = f"127.0.0.1:{self.server_address[1]}", port
        self._flows, self._refuses, self._sockets = threading.Event(), False, set()
        self.mend()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.2,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.reset()
        self._flows.set()
        self.shutdown()
        self.server_close()

    def silence(self):
        """As a pulled cable: neither end is told, and what was sent meanwhile arrives late."""
        self._flows.clear()

    def reset(self):
        """Closes every connection, and each new one."""
        self._refuses = True
        _close(*self._sockets)

    def mend(self):
        self._refuses = False
        self._flows.set()

    def finish_request(self, client, _address):
        if self._refuses:
            return
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            self._sockets |= {client, server}
            replies = threading.Thread(target=self._copy, args=(server, client), daemon=True)
            replies.start()
            self._copy(client, server)
            replies.join()
            self._sockets -= {client, server}

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flows.wait()
                target.sendall(data)
        self._flows.wait()
        _close(source, target)


def _close(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
