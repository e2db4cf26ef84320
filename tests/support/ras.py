"""A stand-in for the client port of NCCL's RAS subsystem, after src/ras/client_support.cc of NCCL 2.30.7."""

import json
import os
import socket
import threading

KINDS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")


def member(rank, pid=None, all_reduces=7, **status):
    healthy = {"init_state": 0, "async_error": 0, "finalize_called": False, "destroy_flag": False, "abort_flag": False}
    counts = dict.fromkeys(KINDS, 0) | {"AllReduce": all_reduces}
    return {**missing(rank, pid), "status": healthy | status, "collective_counts": counts}


def missing(rank, pid=None, **status):
    where = {"rank": rank, "host": "10.0.0.1", "pid": pid or 100 + rank, "cuda_dev": rank, "nvml_dev": rank}
    return {**where, "status": {"unresponsive": True, "considered_dead": False} | status}


def report(ranks, missing_ranks=()):
    communicator = {"hash": "0xae94", "secondary_hash": "0x1:0x2", "size": len(ranks) + len(missing_ranks)}
    communicator |= {"ranks_count": len(ranks), "missing_ranks_count": len(missing_ranks)}
    communicator |= {"ranks": ranks, "missing_ranks": missing_ranks}
    whole = {"nccl_version": "2.30.7", "communicators_count": 1, "communicators": [communicator]}
    return json.dumps({**whole, "ras": {"collection_time_sec": 0.0, "timeouts_count": 0}}, indent=2).encode()


class RasServer:
    """Listens in this process, as NCCL does in each rank. With `answer` None, it never answers STATUS."""

    def __init__(self, answer, port=0, has_json=True, on_command=None):
        self.commands, self._answer, self._has_json = [], answer, has_json
        self._on_command = on_command or self.commands.append
        self._socket = socket.create_server(("127.0.0.1", port), reuse_port=True)
        self.port = self._socket.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _serve(self):
        while True:
            try:
                with self._socket.accept()[0] as client:
                    self._talk(client)
            except ConnectionError:
                continue
            except OSError:
                return

    def _talk(self, client):
        for line in client.makefile():
            self._on_command(command := line.strip().lower())
            if command.startswith("timeout ") or (command == "set format json" and self._has_json):
                client.sendall(b"OK\n")
            elif command != "status":
                client.sendall(f"ERROR: Unknown command {line.strip()}\n".encode())
            elif self._answer is not None:
                client.sendall(self._answer)
                return


def own_report():
    """This process is ahead of a rank that torch knows nothing of."""
    return report([member(0, os.getpid()), member(1, all_reduces=6)])
