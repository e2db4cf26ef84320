"""The step times of the latest runs of each job name, kept in the state folder."""

import contextlib
import hashlib
import logging
import re
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from stallwatch.incidents.files import write_atomically

log = logging.getLogger(__name__)

FOLDER = "step-times"
MAX_RUNS, MAX_NAMES = 20, 2000
MAX_FILE_BYTES = 64 << 10
_SLURM_ID = re.compile(r"-\d{1,12}$")


class Run(BaseModel):
    """One run of a job."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    started_at: AwareDatetime
    world_size: int
    step_s: float = Field(gt=0)  # typical of the whole run
    setup: int = 0  # a checksum of its arguments and its model's size

    def is_like(self, world_size: int, setup: int) -> bool:
        return (self.world_size, self.setup) == (world_size, setup)


class _File(BaseModel):
    """The runs of one name, oldest first."""

    job: str
    runs: tuple[Run, ...] = ()


class History:
    """One file for each name. The methods block on the disk. Users who share a name do not share a history."""

    def __init__(self, state_folder: Path) -> None:
        self._folder = state_folder / FOLDER

    def read(self, job: str, owner: str) -> tuple[Run, ...]:
        path = self._path(job, owner)
        try:
            with path.open("rb") as file:
                return _File.model_validate_json(file.read(MAX_FILE_BYTES)).runs[-MAX_RUNS:]
        except (FileNotFoundError, NotADirectoryError):
            return ()
        except (OSError, ValidationError) as error:
            log.warning("ignoring the step times in %s: %s", path, getattr(error, "strerror", "the file is damaged"))
            return ()

    def write(self, job: str, owner: str, run: Run) -> None:
        """Adds the run, or replaces what was written of it before. Raises OSError."""
        others = (each for each in self.read(job, owner) if each.started_at != run.started_at)
        content = _File(job=job[:200], runs=(*others, run)[-MAX_RUNS:]).model_dump_json(indent=1)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self._path(job, owner), content.encode())
        if len(files := list(self._folder.glob("*.json"))) > MAX_NAMES:
            with contextlib.suppress(FileNotFoundError):
                min(files, key=lambda each: each.stat().st_mtime).unlink()

    def _path(self, job: str, owner: str) -> Path:
        # A job's default name under Slurm ends in its id, which is new in each run.
        key = ascii((_SLURM_ID.sub("", job), owner))
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
