"""Reads and lints the user's source code, for the tools `get_source` and `lint`."""

import io
import tokenize
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path

from stallwatch.lint import Report, lint_paths
from stallwatch.lint.source import MAX_FILE_BYTES, python_files
from stallwatch.mcp.folders import Folders, Refused, fingerprint
from stallwatch.model.incident import Document

MAX_LINTED_FILES = 2000
MAX_LINTED_BYTES = 8 << 20


def saved_name(sources: Mapping[str, str], file: str) -> str | None:
    """The full name of `file` among an incident's saved sources. Verdicts shorten paths, so its end is enough."""
    found = [file] if file in sources else [name for name in sources if name.endswith(f"/{file}")]
    if len(found) > 1:
        raise Refused(f"several saved files have that name; give one of these paths: {', '.join(found[:10])}")
    return found[0] if found else None


def read_python(folders: Folders, file: str) -> tuple[Path, str]:
    """A file's real path and its text. Only `.py` files are read, since a project may also hold keys and data."""
    path = folders.resolve(file)
    if path.suffix != ".py":
        raise Refused(f"{file[:200]} is not a .py file")
    if not path.is_file():
        raise Refused(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Refused(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    data = path.read_bytes()
    try:
        return path, data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0], "replace")
    except (SyntaxError, LookupError, UnicodeError):
        return path, data.decode(errors="replace")


def lines_around(content: str, line: int, around: int) -> list[Document]:
    """Line number `line`, with up to `around` lines on each side."""
    lines = io.StringIO(content.removeprefix("\ufeff"), newline=None).readlines()
    if line > len(lines):
        raise Refused(f"there is no line {line:,}: the file has {len(lines):,}")
    numbers = range(max(1, line - around), min(len(lines), line + around) + 1)
    return [{"line": number, "text": lines[number - 1].rstrip().expandtabs()} for number in numbers]


def lint_report(folders: Folders, path: str) -> Report:
    """Lints a file or a folder. Refuses one that is too large to lint within a tool call."""
    target = folders.resolve(path)
    if not target.exists():
        raise Refused(f"{target} does not exist")
    if not target.is_dir() and target.suffix != ".py":
        raise Refused(f"{path[:200]} is not a .py file")
    entries = list(islice(python_files([target]), MAX_LINTED_FILES + 1))  # python_files does not follow links
    files = [entry for entry in entries if isinstance(entry, Path)]
    size = sum(min(file.stat().st_size, MAX_FILE_BYTES) for file in files)
    if not entries:
        raise Refused(f"no Python files under {target}")
    if len(entries) > MAX_LINTED_FILES or size > MAX_LINTED_BYTES:
        raise Refused(
            f"{target} has more than {MAX_LINTED_FILES:,} files or {MAX_LINTED_BYTES >> 20} MiB of Python; "
            "give one of its subfolders or files"
        )
    return _lint(target, fingerprint(files))


@lru_cache(maxsize=1)
def _lint(target: Path, files_fingerprint: object) -> Report:
    """Cached, so that the next page is quick. The fingerprint is in the cache's key, so an edit is noticed."""
    return lint_paths([target])
