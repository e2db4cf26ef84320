"""What stallwatch asks of Kubernetes and tells it. Nothing here acts unless the settings say so."""

from stallwatch.agent.core import Agent
from stallwatch.agent.ranks.process import Process
from stallwatch.coordinator.core import Coordinator
from stallwatch.model.cluster import Workload
from stallwatch.model.text import printable
from stallwatch.schedulers.kubernetes.api import Api
from stallwatch.schedulers.kubernetes.condition import NodeCondition
from stallwatch.schedulers.kubernetes.events import EventWriter
from stallwatch.schedulers.kubernetes.pods import PodDirectory
from stallwatch.schedulers.kubernetes.recovery import NodeTaints, PodConditions
from stallwatch.settings.kubernetes import KubernetesSettings

__all__ = ["add_kubernetes_to_agent", "add_kubernetes_to_coordinator"]


def add_kubernetes_to_agent(agent: Agent, settings: KubernetesSettings) -> None:
    if settings.own_pod:
        namespace, pod, uid = settings.own_pod.split("/")

        async def own_pod(process: Process) -> Workload:
            return Workload(namespace, pod, uid, printable(settings.own_workload))

        agent.find_workload = own_pod
    elif settings.enabled:
        directory = PodDirectory(Api(settings), agent.name, agent.now)
        agent.find_workload = lambda process: directory.find(process.cgroup())
        agent.extensions.append(directory)
    if settings.node_condition:
        agent.extensions.append(NodeCondition(Api(settings), agent.name, agent.extension_runner.fitness))


def add_kubernetes_to_coordinator(coordinator: Coordinator, settings: KubernetesSettings) -> None:
    def first_pod(job_id: str) -> Workload | None:
        ranks = (process for monitor in coordinator.find(job_id) for _, process in sorted(monitor.job.ranks.items()))
        return next((process.identity.workload for process in ranks), None)

    if settings.enabled:
        coordinator.notifier.listeners.append(EventWriter(Api(settings), first_pod))
    if settings.taint:
        taints = NodeTaints(Api(settings), coordinator.nodes.unfit)
        coordinator.recovery.actuators.append(taints)
        coordinator.notifier.listeners.append(taints)
    if settings.enabled and settings.pod_conditions:
        coordinator.recovery.actuators.append(PodConditions(Api(settings)))
