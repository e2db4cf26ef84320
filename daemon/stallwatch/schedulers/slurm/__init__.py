"""What stallwatch asks of Slurm.

Only an agent can check which Slurm job a rank is in. So the coordinator says what is wanted (actuators.py), and an
agent of the job runs `scontrol` (control.py).
"""

import shutil

from stallwatch.agent.core import Agent
from stallwatch.coordinator.core import Coordinator
from stallwatch.schedulers.slurm.actuators import SlurmDrain, SlurmNote, SlurmRequeue
from stallwatch.schedulers.slurm.control import SlurmControl
from stallwatch.settings.slurm import SlurmSettings

__all__ = ["add_slurm_to_agent", "add_slurm_to_coordinator"]


def add_slurm_to_agent(agent: Agent, settings: SlurmSettings, beside_job: bool) -> None:
    if shutil.which("scontrol") and shutil.which("squeue"):
        requeues = not beside_job if settings.requeue is None else settings.requeue
        control = SlurmControl(agent, requeues, settings.drain)
        agent.extensions.append(control)
        agent.commands.slurm, agent.reporter.slurm_actions = control.execute, control.offered


def add_slurm_to_coordinator(coordinator: Coordinator) -> None:
    coordinator.recovery.actuators += [each(coordinator.now) for each in (SlurmNote, SlurmDrain, SlurmRequeue)]
