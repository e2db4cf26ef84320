"""The `slurm:` section of the settings."""

from pydantic import BaseModel, ConfigDict, Field


class SlurmSettings(BaseModel):
    """What an agent may ask of Slurm under `on_incident: recover`. It runs `scontrol` with its own rights."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    requeue: bool | None = Field(
        default=None,
        description="Requeue a batch job that should be tried again, without its faulty nodes. If unset, `stallwatch "
        "agent` does so. `stallwatch run` does not, and leaves it to the batch script to act on its exit status.",
    )
    drain: bool = Field(
        default=False,
        description="Drain this node when a job leaves it out and it is not fit. The setting `node` must then be its "
        "name in Slurm.",
    )
