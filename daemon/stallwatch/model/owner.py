"""Whose job it is, for reports and sums. It gives no rights: those follow from the uid alone."""

from dataclasses import dataclass

from stallwatch.model.text import printable

MAX_NAME = 100


@dataclass(frozen=True, slots=True)
class Owner:
    """Each name is empty where it is not known. The fields have the names that they have in `incident.json`."""

    user: str = ""
    team: str = ""
    slurm_account: str = ""
    slurm_job: str = ""


def owner_name(text: str) -> str:
    """A name from a job's environment, made fit to be sent, shown and used as a label."""
    return printable(text.strip(), MAX_NAME)[:MAX_NAME]
