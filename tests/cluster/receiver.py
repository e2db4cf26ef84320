"""A webhook's receiver, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver:
    def __init__(self):
        self.taken, self.attempts = [], []
        self.statuses = []  # for the next requests
        self.status = 200  # after those
        self.reason = b""  # the body of every reply
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = receiver.statuses.pop(0) if receiver.statuses else receiver.status
                receiver.attempts.append((self.path, self.headers["Idempotency-Key"]))
                if status == 200:
                    receiver.taken.append(body)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.send_header("Content-Length", str(len(receiver.reason)))
                self.end_headers()
                self.wfile.write(receiver.reason)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/secret"

    @property
    def events(self):
        return [body["event"] for body in self.taken]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
