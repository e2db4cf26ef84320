"""Writes frozen/state by running the released version on real faults: python -m tests.release.make_state

So that no path or name of the machine gets into it, the jobs run in namespaces of their own, where all is under /srv
and the host is node-a. That takes `unshare`, and a Python that does not live under /srv or /usr.
"""

import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.cluster.receiver import Receiver
from tests.release import released, steering
from tests.scenarios import harness

STATE = released.FROZEN / "state"
NEUTRAL = Path("/srv")
RANKS = 3
DISGUISE = """
hostname node-a
mount -t tmpfs none /srv
mkdir /srv/python /srv/site-packages /srv/stallwatch
mount --bind "$1" /srv/python
mount --bind "$2" /srv/site-packages
mount --bind "$3/daemon" /srv/stallwatch
PYTHONPATH=/srv/stallwatch:/srv/site-packages /srv/python/bin/python3 -m tests.release.make_state --disguised
"""


def record(order, webhook):
    orders = NEUTRAL / order
    orders.mkdir()
    job = harness.torchrun(NEUTRAL / "train.py", orders, ranks=RANKS)
    env = harness.environment(**steering.NO_HARDWARE, STALLWATCH_JOB=order, STALLWATCH_WEBHOOK_URL=webhook.url)
    with harness.start_run(orders, job, "--stall-after", "5", env=env, state=NEUTRAL / "state", cwd=NEUTRAL) as run:
        run.until(lambda: [each for each in run.warnings("probe_failed") if each["job"] == order])
        steering.until_training(run, RANKS)
        if order == "stall":
            subprocess.run([*harness.STALLWATCH, "dump", order, "--http", run.http], check=True)
            steering.stall(run, orders)
        else:
            (orders / order).touch()
            steering.incident_with(run, job=order)
        if order not in ("raise", "kill"):
            run.process.terminate()
        run.wait()


def record_all():
    shutil.copy(steering.JOB, NEUTRAL / "train.py")
    with Receiver() as webhook:
        for order in ("mismatch", "stall", "deadlock", "raise", "kill"):
            record(order, webhook)
    shutil.rmtree(STATE, ignore_errors=True)
    shutil.copytree(NEUTRAL / "state", STATE)


def main():
    with tempfile.TemporaryDirectory() as code:
        released.extract(code, "daemon")
        places = [sys.base_prefix, sysconfig.get_path("purelib"), code]
        unshare = ["unshare", "--map-root-user", "--mount", "--uts"]
        subprocess.run([*unshare, "sh", "-ec", DISGUISE, "sh", *places], cwd=released.ROOT, check=True)
    private = [*places, str(released.ROOT), f"{Path.home()}/", f'"{socket.gethostname()}"']
    for file in filter(Path.is_file, STATE.rglob("*")):
        if found := [text for text in private if text.encode() in file.read_bytes()]:
            sys.exit(f"{file} holds {found}")


if __name__ == "__main__":
    record_all() if "--disguised" in sys.argv else main()
