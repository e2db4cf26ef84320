"""Decides which paths the tools may read. Every path is checked here, whether a tool call or an incident names it."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from stallwatch.incidents.saved import CannotRead
from stallwatch.postmortem.inputs import MAX_FILES, files_below
from stallwatch.settings.schema import Settings


class Refused(Exception):
    """A tool call cannot be answered. The message says why, and is shown to the coding agent."""


class ForbiddenPath(Refused, CannotRead):
    """A path is not valid, or leads outside the readable folders."""


class Folders:
    """The readable folders: those that the user gave to `stallwatch mcp`, and the state folder."""

    def __init__(self, given: Sequence[Path], settings: Settings) -> None:
        self._given = [Path(os.path.realpath(os.path.expanduser(folder))) for folder in given]
        for named, folder in zip(given, self._given, strict=True):
            if not os.path.isdir(folder):
                raise Refused(f"{named} is not a folder")
        # A link is followed only if the user chose the state folder. Otherwise a cloned repository could hold a link
        # called .stallwatch, and make any folder readable.
        is_chosen = "state_dir" in settings.model_fields_set
        self._state = Path(os.path.realpath(settings.state_dir)) if is_chosen else settings.state_dir.absolute()
        self.roots = list(dict.fromkeys([*self._given, self._state]))

    def state_folders(self) -> list[Path]:
        """The folders that may hold incidents: each readable folder, and `.stallwatch` inside each given one."""
        default = Settings.model_fields["state_dir"].default
        return [*dict.fromkeys([*self._given, self._state]), *(folder / default for folder in self._given)]

    def resolve(self, path: str | Path) -> Path:
        """The real path, without links or `..`. A relative path starts at the first readable folder.

        Raises ForbiddenPath if it is outside them. The message does not reveal whether the path exists, or where a
        link leads.
        """
        try:
            real = Path(os.path.realpath(self.roots[0] / path))
            # At a loop of links, realpath stops resolving. The rest of the path may then still contain links.
            has_no_links = not any(map(os.path.islink, (real, *real.parents)))
        except (ValueError, OSError, RecursionError):
            raise ForbiddenPath(f"{str(path)[:200]!r} is not a valid path") from None
        if not has_no_links or not any(real.is_relative_to(root) for root in self.roots):
            raise ForbiddenPath(
                f"{str(path)[:200]} does not lead into the folders that this server may read "
                f"({', '.join(map(str, self.roots))}); the user can add one to the `stallwatch mcp` command"
            )
        return real

    def entries(self, folder: Path) -> list[Path]:
        """The files below a resolved path. Refuses if one is a link to outside, since the analysis follows links."""
        below = files_below(folder, lambda path, why: None) if folder.is_dir() else [folder]
        entries = list(islice(below, MAX_FILES + 1))
        if len(entries) > MAX_FILES:
            raise Refused(f"{folder} has more than {MAX_FILES:,} files; give one of its subfolders")
        for entry in entries:
            if entry.is_symlink():
                self.resolve(entry)
        return entries


def fingerprint(files: Sequence[Path]) -> tuple[object, ...]:
    """A value that changes whenever one of the files changes, for use as a cache key."""
    states = ((file, file.stat()) for file in files if file.exists())
    return tuple((file, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for file, state in states)
