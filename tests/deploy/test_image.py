"""The parts of the image and the units that need no container runtime. `make test-kubelet` builds the image."""

import sysconfig

from tests.deploy.tools import DEPLOY, attempt


def test_the_units_are_sound(tmp_path):
    for unit in DEPLOY.glob("systemd/*.service"):
        text = unit.read_text().replace("/opt/stallwatch/bin", sysconfig.get_path("scripts"))
        (tmp_path / unit.name).write_text(text)
        result = attempt("systemd-analyze", "verify", tmp_path / unit.name)
        assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr
