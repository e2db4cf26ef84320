"""The `gpu:` section of the settings."""

from pydantic import BaseModel, ConfigDict, Field, model_validator

from stallwatch.settings.types import Location, Seconds


class GpuSettings(BaseModel):
    """How the agent monitors the node's GPUs and InfiniBand ports."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    enabled: bool = Field(default=True, description="Monitor the node's NVIDIA GPUs and InfiniBand ports.")
    interval: Seconds = Field(
        default=2.0,
        ge=0.05,
        le=300,
        description="Seconds between two readings of each GPU and port. NVLinks and port counters are read at every "
        "tenth reading.",
    )
    stale_after: Seconds = Field(
        default=15.0,
        gt=0,
        le=3600,
        description="Seconds without an answer from the driver after which its readings are left out of the metrics. "
        "After three times as long there is a warning. It must be at least twice `interval`.",
    )
    fault_window: Seconds = Field(
        default=600.0,
        gt=0,
        le=86400,
        description="Seconds for which a one-time error, such as an Xid (an error code of the NVIDIA driver), still "
        "counts as evidence in a verdict.",
    )
    faults_dir: Location | None = Field(
        default=None,
        description="The folder in which the agent keeps the faults that make its node unfit. If unset, `nodes` in the "
        "state folder.",
    )
    kernel_log: str = Field(
        default="/dev/kmsg",
        description="The device or text file in which to look for Xid lines. Reading `/dev/kmsg` usually needs "
        "`CAP_SYSLOG`. Set it to an empty string in the file to read no log.",
    )
    infiniband: str = Field(
        default="/sys/class/infiniband",
        description="The sysfs folder of the InfiniBand devices. Set it to an empty string in the file to read no "
        "ports.",
    )

    @model_validator(mode="after")
    def _check_stale_after(self) -> "GpuSettings":
        if self.stale_after < 2 * self.interval:
            raise ValueError(f"stale_after ({self.stale_after:g}) must be at least twice interval ({self.interval:g})")
        return self
