"""Two hosts: network namespaces joined by a training link and a control link, or else loopback."""

import contextlib
import os
import shutil
import subprocess
import warnings

from tests.scenarios.harness import wait_until

TRAINING, CONTROL = "train0", "control0"
_SUBNETS = {TRAINING: "10.77.1", CONTROL: "10.77.2"}


class Loopback:
    interface = "lo"
    can_cut = False

    def on(self, host):
        return []

    def address(self, host, link):
        return "127.0.0.1"


class Namespaces:
    """Each lives as long as the process that holds it, so nothing is left behind, and the host's own is untouched."""

    interface = TRAINING
    can_cut = True

    def __init__(self, holders):
        self._holders = holders
        for link in _SUBNETS:
            self._ip(0, "link", "add", link, "type", "veth", "peer", "name", link, "netns", holders[1].pid)
        for host in (0, 1):
            self._ip(host, "link", "set", "lo", "up")
            for link in _SUBNETS:
                self._ip(host, "address", "add", f"{self.address(host, link)}/24", "dev", link)
                self._ip(host, "link", "set", link, "up")

    def on(self, host):
        return ["nsenter", f"--net=/proc/{self._holders[host].pid}/ns/net"]

    def address(self, host, link):
        return f"{_SUBNETS[link]}.{host + 1}"

    def cut(self, *links):
        for link in links:
            self._ip(1, "link", "set", link, "down")

    def mend(self, *links):
        for link in links:
            self._ip(1, "link", "set", link, "up")

    def _ip(self, host, *words):
        subprocess.run([*self.on(host), "ip", *map(str, words)], check=True, capture_output=True)


def _allows_namespaces():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    trial = ["unshare", "--net", "ip", "link", "add", TRAINING, "type", "veth", "peer", "name", CONTROL]
    return subprocess.run(trial, capture_output=True).returncode == 0


@contextlib.contextmanager
def two_hosts():
    if not _allows_namespaces():
        warnings.warn("no network namespaces here: running on loopback, and cutting no link", stacklevel=1)
        yield Loopback()
        return
    with contextlib.ExitStack() as stack:
        holders = [
            stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)) for _ in "ab"
        ]
        ours = os.readlink("/proc/self/ns/net")
        wait_until(lambda: all(os.readlink(f"/proc/{holder.pid}/ns/net") != ours for holder in holders))
        yield Namespaces(holders)
