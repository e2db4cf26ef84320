"""The node's GPUs and InfiniBand ports: their readings, and what those mean for a rank."""

from stallwatch.agent.gpu.monitor import FaultyGpu, GpuMonitor

__all__ = ["FaultyGpu", "GpuMonitor"]
