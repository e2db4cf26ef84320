"""Runs processes as other users of this machine. They need no account: the kernel knows only the uid."""

import asyncio
import contextlib
import functools
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import stallwatch
from tests.scenarios.harness import environment

ALICE, BOB = 60_001, 60_002
_CLIENT = """
import http.client, json, sys
answers = []
for method, path in json.loads(sys.argv[2]):
    connection = http.client.HTTPConnection(sys.argv[1])
    connection.request(method, path, headers=json.loads(sys.argv[3]))
    reply = connection.getresponse()
    answers.append((reply.status, reply.read().decode(errors="replace")))
print(json.dumps(answers))
"""


def python_for_others():
    """A Python that other users can run, given `as_user`. Ours may lie in root's home. Skips the test if none can."""
    if os.geteuid() != 0:
        pytest.skip("only root can start a process of another user")
    return _find_python() or pytest.skip("other users cannot run this Python or read this checkout")


def as_user(uid, **variables):
    """Options for subprocess."""
    path = os.pathsep.join([str(Path(stallwatch.__file__).parents[1]), sysconfig.get_path("purelib")])
    env = environment(PYTHONPATH=path, HOME="/nonexistent", USER=f"user{uid}", **variables)
    return {"user": uid, "group": uid, "extra_groups": [], "cwd": "/", "env": env}


async def ask_as(uid, address, *requests, **headers):
    """The status and the text of the answer to each (method, path), sent by a process of that user."""
    command = [python_for_others(), "-S", "-c", _CLIENT, address, json.dumps(requests), json.dumps(headers)]
    return json.loads(await asyncio.to_thread(subprocess.check_output, command, **as_user(uid)))


@functools.cache
def _find_python():
    for python in (sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([python, "-c", "import stallwatch.model, psutil"], check=True, **as_user(ALICE))
            return python
    return None
