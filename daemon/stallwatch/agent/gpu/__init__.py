"""Monitors the node's GPUs and InfiniBand ports, and tells which of their faults affect a rank."""

from stallwatch.agent.gpu.monitor import GpuMonitor

__all__ = ["GpuMonitor"]
