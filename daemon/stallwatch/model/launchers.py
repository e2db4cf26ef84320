"""Recognises the programs that start the ranks of a job."""

import re
from collections.abc import Sequence

_LAUNCHER = re.compile(
    r"torchrun|accelerate(-launch)?|deepspeed|ft_launcher|torch\.distributed\.(run|launch)"
    r"|(deepspeed\.launcher|accelerate\.commands)\.\w+"
)


def names_launcher(word: str) -> bool:
    """Whether a word of a command line is the path or the module of a launcher."""
    return bool(_LAUNCHER.fullmatch(word.rpartition("/")[2]))


def is_launcher(command: Sequence[str]) -> bool:
    """Whether a Python interpreter with this command line runs a launcher. `stallwatch run -- torchrun` does not."""
    return names_launcher(next((word for word in command[1:] if not word.startswith("-")), ""))
