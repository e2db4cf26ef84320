"""Starts jobs on any backend from outside pytest, as benchmarks do."""

from tests.scenarios.backends import GLOO, ON_RIG, RIG
from tests.scenarios.harness import torchrun

BACKENDS = {backend.name: backend for backend in (GLOO, *ON_RIG)}


def torchrun_on(backend, script, *arguments, **options):
    return [*[RIG] * backend.on_rig, backend.python, *torchrun(script, *arguments, **options)[1:]]
