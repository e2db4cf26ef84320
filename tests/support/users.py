"""Runs processes as other users of this machine. They need no account: the kernel knows only the uid."""

import asyncio
import functools
import json
import os
import subprocess
import sys

import pytest

ALICE, BOB = 60_001, 60_002
_CLIENT = """
import http.client, json, sys
answers = []
for method, path in json.loads(sys.argv[2]):
    connection = http.client.HTTPConnection(sys.argv[1])
    connection.request(method, path, headers=json.loads(sys.argv[3]))
    reply = connection.getresponse()
    answers.append((reply.status, reply.read().decode()))
print(json.dumps(answers))
"""


def as_user(uid):
    """Options for subprocess. Skips the test where that user could not run stallwatch."""
    if reason := _why_no_other_users():
        pytest.skip(reason)
    return _options(uid)


async def ask_as(uid, address, *requests, **headers):
    """The status and the text of the answer to each (method, path), sent by a process of that user."""
    command = [sys.executable, "-S", "-c", _CLIENT, address, json.dumps(requests), json.dumps(headers)]
    return json.loads(await asyncio.to_thread(subprocess.check_output, command, **as_user(uid)))


def _options(uid):
    return {"user": uid, "group": uid, "extra_groups": [], "cwd": "/"}


@functools.cache
def _why_no_other_users():
    if os.geteuid() != 0:
        return "only root can start a process of another user"
    try:
        subprocess.run([sys.executable, "-c", "import stallwatch.model"], check=True, **_options(ALICE))
    except (OSError, subprocess.CalledProcessError):
        return "other users cannot read this Python or this checkout"
    return ""
