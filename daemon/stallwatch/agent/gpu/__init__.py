"""Monitors the node's GPUs and InfiniBand ports, and tells which of their faults affect a rank."""

from stallwatch.agent.gpu.monitor import FaultyGpu, GpuMonitor

__all__ = ["FaultyGpu", "GpuMonitor"]
