"""The metrics of GPUs and InfiniBand ports, built at scrape time.

The labels `UUID` and `gpu` are spelt as in dcgm-exporter, so that a query can join its series with ours.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallwatch.agent.extension import RankInfo
from stallwatch.agent.gpu.device import CLOCK_REASONS, Gpu
from stallwatch.agent.gpu.infiniband import ERROR_COUNTERS, Port
from stallwatch.model import xids

_GPU = ("UUID", "gpu")
_PORT = ("device", "port")
_Row = tuple[Sequence[str], float]  # the label values and the value of one series


class _Reading(NamedTuple):
    """A metric that is copied from the NVML worker's readings."""

    metric: str
    help: str
    readings: Mapping[str, str]  # the reading's name -> its `kind` label, or "" if the metric has no such label
    scale: float = 1.0


_READINGS = (
    _Reading(
        "utilization_ratio",
        "The share of time in which a kernel was running. A kernel that only waits for other ranks counts too.",
        {"utilization": ""},
        0.01,
    ),
    _Reading("memory_used_bytes", "GPU memory in use.", {"memory_used": ""}),
    _Reading("memory_total_bytes", "GPU memory installed.", {"memory_total": ""}),
    _Reading("temperature_celsius", "The temperature of the GPU chip.", {"temperature": ""}),
    _Reading("power_watts", "The power that the GPU draws.", {"power": ""}, 1e-3),
    _Reading("clock_hertz", "The GPU's clock speeds.", {"sm_clock": "sm", "memory_clock": "memory"}, 1e6),
    _Reading(
        "ecc_errors_total",
        "Memory errors since the driver was loaded.",
        {"ecc_corrected": "corrected", "ecc_uncorrected": "uncorrected"},
    ),
    _Reading(
        "remapped_rows",
        "Memory rows that the GPU has replaced with spare ones because of errors.",
        {"rows_corrected": "corrected", "rows_uncorrected": "uncorrected"},
    ),
    _Reading("pcie_replays_total", "PCIe packets that had to be sent again.", {"pcie_replays": ""}),
    _Reading("nvlinks_up", "The number of the GPU's NVLinks that are active.", {"nvlinks_up": ""}),
    _Reading(
        "nvlink_errors_total",
        "NVLink errors, summed over the GPU's links.",
        {f"nvlink_{kind}": kind for kind in ("crc", "replay", "recovery", "receive")},
    ),
)


def source_metrics(sources: Mapping[str, bool], driver_hung: bool) -> Iterator[Metric]:
    """The metrics that say whether each source of hardware data works."""
    yield from _family(
        "gpu_source_up",
        f"1 if this source of hardware data is present and answers. {_one_of('source', sources)}",
        ["source"],
        (([source], up) for source, up in sources.items()),
    )
    yield from _family("gpu_driver_hung", "1 if calls to the NVIDIA driver do not return.", [], [([], driver_hung)])


def gpu_metrics(gpus: Sequence[Gpu], ranks: Iterable[tuple[RankInfo, Gpu]], now: float) -> Iterator[Metric]:
    yield from _family(
        "gpu_info",
        "1 for each GPU of this node.",
        [*_GPU, "model", "pci_bus_id"],
        (([*_labels(gpu), gpu.model, gpu.bus_id], 1) for gpu in gpus),
    )
    yield from _family(
        "gpu_rank_info",
        "1 for each rank whose GPU is known. The labels say which GPU it is.",
        [*_GPU, "job_name", "job_id", "rank"],
        (([*_labels(gpu), rank.job, rank.job_id, str(rank.rank)], 1) for rank, gpu in ranks),
    )
    yield from _family(
        "gpu_stale",
        "1 if the driver has stopped answering for this GPU. Its readings are then left out.",
        _GPU,
        ((_labels(gpu), gpu.stale(now)) for gpu in gpus if gpu.index >= 0),
    )
    yield from _family(
        "gpu_condition",
        "1 for each problem that the GPU has now, such as `lost`, `slowdown` or `nvlink_down`. Absent otherwise.",
        [*_GPU, "condition"],
        (([*_labels(gpu), name], 1) for gpu in gpus for name in gpu.conditions(now)),
    )
    yield from _family(
        "gpu_xids_total",
        "Xids (error codes of the NVIDIA driver) since the agent started. "
        + _one_of("origin", (origin.value for origin in xids.Origin)),
        [*_GPU, "xid", "origin"],
        (
            ([*_labels(gpu), str(code), xids.meaning(code).origin.value], count)
            for gpu in gpus
            for code, count in gpu.xid_counts.items()
        ),
    )
    yield from _readings([(gpu, gpu.values(now)) for gpu in gpus])


def fitness_metrics(is_fit: bool | None, gpus: Sequence[Gpu], faulty: Sequence[Gpu]) -> Iterator[Metric]:
    yield from _family(
        "gpu_fault",
        "1 if the GPU has had a fault that needs a reset, a reboot or a repair, until it has had that.",
        _GPU,
        ((_labels(gpu), gpu in faulty) for gpu in gpus),
    )
    yield from _family(
        "node_fit",
        "1 if the node is fit to run jobs, and 0 if not, as `stallwatch node-check` says. Absent if that is not known.",
        (),
        [] if is_fit is None else [((), is_fit)],
    )


def port_metrics(ports: Sequence[Port]) -> Iterator[Metric]:
    yield from _family(
        "infiniband_port_up",
        "1 if the InfiniBand or RoCE port is active.",
        _PORT,
        (([port.device, port.number], port.up) for port in ports),
    )
    yield from _family(
        "infiniband_port_errors_total",
        f"The port's error counters. {_one_of('kind', ERROR_COUNTERS)}",
        [*_PORT, "kind"],
        (([port.device, port.number, kind], count) for port in ports for kind, count in port.errors.items()),
    )


def _readings(latest: Sequence[tuple[Gpu, Mapping[str, float]]]) -> Iterator[Metric]:
    for spec in _READINGS:
        has_kinds = any(spec.readings.values())
        yield from _family(
            f"gpu_{spec.metric}",
            f"{spec.help} {_one_of('kind', spec.readings.values())}" if has_kinds else spec.help,
            [*_GPU, "kind"] if has_kinds else _GPU,
            (
                ([*_labels(gpu), kind] if has_kinds else _labels(gpu), values[reading] * spec.scale)
                for gpu, values in latest
                for reading, kind in spec.readings.items()
                if reading in values
            ),
        )
    yield from _family(
        "gpu_clock_limited",
        f"1 if the GPU had lowered its clocks for this reason at the last reading. {_one_of('reason', CLOCK_REASONS)}",
        [*_GPU, "reason"],
        (
            ([*_labels(gpu), reason], bool(int(values["clock_reasons"]) & bit))
            for gpu, values in latest
            if "clock_reasons" in values
            for reason, bit in CLOCK_REASONS.items()
        ),
    )


def _family(name: str, help: str, labels: Sequence[str], rows: Iterable[_Row]) -> Iterator[Metric]:
    """Yields the metric, or nothing if it has no rows. If two rows have the same labels, the last one is used."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(f"stallwatch_{name}", help, labels=labels)
    for label_values, value in {tuple(label_values): value for label_values, value in rows}.items():
        metric.add_metric(label_values, value)
    if metric.samples:
        yield metric


def _labels(gpu: Gpu) -> tuple[str, str]:
    return gpu.uuid, str(gpu.index) if gpu.index >= 0 else ""


def _one_of(label: str, values: Iterable[str]) -> str:
    return f"`{label}` is one of {', '.join(f'`{value}`' for value in values)}."
