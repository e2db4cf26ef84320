"""Which paths the tools may read. Every path passes through here, whether an agent or an incident names it."""

import os
from collections.abc import Sequence
from pathlib import Path

from stallwatch.incidents.saved import CannotRead
from stallwatch.settings.schema import Settings


class Refused(Exception):
    """A tool call cannot be answered. The message says why, and is shown to the coding agent."""


class ForbiddenPath(Refused, CannotRead):
    """A path is not valid, or leads outside the readable folders."""


class Folders:
    def __init__(self, given: Sequence[Path], settings: Settings) -> None:
        self._given = [Path(os.path.realpath(os.path.expanduser(folder))) for folder in given]
        for named, folder in zip(given, self._given, strict=True):
            if not os.path.isdir(folder):
                raise Refused(f"{named} is not a folder")
        # Nobody chose the default, so a link of that name in a cloned repository must not widen what is read.
        is_chosen = "state_dir" in settings.model_fields_set
        self._state = Path(os.path.realpath(settings.state_dir)) if is_chosen else settings.state_dir.absolute()
        self.roots = list(dict.fromkeys([*self._given, self._state]))

    def state_folders(self) -> list[Path]:
        """Where there may be incidents: any root, and the default state folder of a project."""
        default = Settings.model_fields["state_dir"].default
        return [*self.roots, *(folder / default for folder in self._given)]

    def resolve(self, path: str | Path) -> Path:
        """The path without links or `..`. A relative one starts at the first root.

        The refusal is the same whether or not the path exists, and does not say where a link leads.
        """
        try:
            real = Path(os.path.realpath(self.roots[0] / path))
            # At a loop of links realpath gives up and merely tidies the rest, which may hold further links.
            is_plain = not any(map(os.path.islink, (real, *real.parents)))
        except (ValueError, OSError, RecursionError):
            raise ForbiddenPath(f"{str(path)[:200]!r} is not a valid path") from None
        if not is_plain or not any(real.is_relative_to(root) for root in self.roots):
            raise ForbiddenPath(
                f"{str(path)[:200]} does not lead into the folders that this server may read "
                f"({', '.join(map(str, self.roots))}); the user can add one to the `stallwatch mcp` command"
            )
        return real

    def entries(self, folder: Path) -> list[Path]:
        """What a resolved folder holds, for handing it to code that follows links. Refuses if one leads outside."""
        entries = sorted(folder.iterdir())
        for entry in entries:
            if entry.is_symlink():
                self.resolve(entry)
        return entries


def fingerprint(files: Sequence[Path]) -> tuple[object, ...]:
    """Changes when one of the files does."""
    states = ((file, file.stat()) for file in files if file.exists())
    return tuple((file, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for file, state in states)
