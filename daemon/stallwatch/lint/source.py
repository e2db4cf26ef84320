"""Finds Python files and parses them, within limits, without running them."""

import ast
import io
import itertools
import os
import re
import stat
import symtable
import sys
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from stallwatch.lint.findings import Unreadable
from stallwatch.lint.values import MAX_ITEMS

MAX_FILE_BYTES = 2 * 1024 * 1024
MAX_TOKENS = 500_000  # Python's parser takes about 500 bytes for each. Ordinary code reaches the size limit first.
MAX_NESTING = 200
_MAX_QUOTED_CHARACTERS = 160
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages"})
_SUPPRESSION = re.compile(r"#\s*stallwatch:\s*ignore(?:\s*\[([^\]#]*)\]|(?![\w-]|\s*\[))")
_TOKEN = re.compile(r"[\w\\]+|[\S\n]")
# A number, a plain string or a short row of numbers, and the comma after it.
_CONSTANT = r"""(?:\s*(?:-?\d[\w.+-]*|"[\w ./-]*"|'[\w ./-]*'|[\[(][\d\s.,e-]{0,200}[\])]),)"""
_TABLE = re.compile(rf"(?<=,)({_CONSTANT}{{1,{MAX_ITEMS}}})({_CONSTANT}{{0,4096}})", re.ASCII)


class SourceError(Exception):
    """A file cannot be linted; the message says why."""


class Source:
    """One parsed file."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self._text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.lines = self._text.removesuffix("\n").split("\n") if self._text else []
        self.tree = _parse(_within_token_limit(self._text))
        self.words = _words_within_nesting_limit(self.tree)

    def quote(self, line: int) -> str:
        return self.lines[line - 1][: 4 * _MAX_QUOTED_CHARACTERS].strip()[:_MAX_QUOTED_CHARACTERS]

    def column(self, line: int, byte_offset: int) -> int:
        """Converts the parser's offset, in UTF-8 bytes from 0, to an editor's column, in characters from 1."""
        text = self.lines[line - 1]
        return 1 + (byte_offset if text.isascii() else len(text.encode()[:byte_offset].decode(errors="ignore")))

    def suppressions(self) -> dict[int, frozenset[str]]:
        """Maps each line to the rules that a comment turns off there. An empty set means all rules.

        A comment on a line of its own applies to the next line.
        """
        silenced: dict[int, frozenset[str]] = {}
        if not _SUPPRESSION.search(self._text):
            return silenced
        for token in tokenize.generate_tokens(io.StringIO(self._text).readline):
            if token.type == tokenize.COMMENT and (match := _SUPPRESSION.search(token.string)):
                line = token.start[0] + (1 if token.line.lstrip().startswith("#") else 0)
                silenced[line] = frozenset((match[1] or "").replace(",", " ").split())
        return silenced


def python_files(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path | Unreadable]:
    """Yields each given file and the `.py` files under each given folder, once each and in a stable order."""
    seen: set[str] = set()
    for path in map(Path, paths):
        for entry in _search(path) if os.path.isdir(path) else [path]:
            identity = os.path.abspath(entry if isinstance(entry, Path) else entry.file)
            if identity not in seen:
                seen.add(identity)
                yield entry


def _search(root: Path) -> Iterator[Path | Unreadable]:
    pending = [root]
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            yield Unreadable(str(folder), error.strerror or str(error))
            continue
        # Links are not followed, so a search never leaves the folder it was given.
        for entry in entries:
            if entry.name.endswith(".py") and entry.is_file(follow_symlinks=False):
                yield folder / entry.name
        pending += [folder / entry.name for entry in reversed(entries) if _is_project_folder(entry)]


def _is_project_folder(entry: os.DirEntry[str]) -> bool:
    return (
        entry.is_dir(follow_symlinks=False)
        and not entry.name.startswith(".")
        and entry.name not in _SKIPPED_FOLDERS
        and not os.path.exists(os.path.join(entry.path, "pyvenv.cfg"))
    )


def read(path: Path) -> Source:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise SourceError("not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SourceError(error.strerror or str(error)) from error
    except ValueError as error:
        raise SourceError(f"not a valid path: {error}") from error
    if len(data) > MAX_FILE_BYTES:
        raise SourceError(f"larger than the limit of {MAX_FILE_BYTES // 1024**2} MiB")
    if b"\0" in data:
        raise SourceError("contains NUL bytes: binary or UTF-16, which Python cannot run; save it as UTF-8")
    try:
        encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
        text = data.decode(encoding)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise SourceError(f"cannot be decoded ({error}); save it as UTF-8 or give it a coding line") from error
    return Source(str(path), text)


def _within_token_limit(text: str) -> str:
    """The text to parse. If there is too much, most items of long lists of constants are replaced with spaces."""
    if _has_too_many_tokens(text):
        text = _TABLE.sub(lambda table: table[1] + re.sub(r"\S", " ", table[2]), text)
        if _has_too_many_tokens(text):
            raise SourceError(f"has more than the limit of {MAX_TOKENS:,} words, symbols and line ends")
    return text


def _has_too_many_tokens(text: str) -> bool:
    return len(text) > MAX_TOKENS and any(itertools.islice(_TOKEN.finditer(text), MAX_TOKENS, None))


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those about invalid escapes in the linted code
            # On Python 3.10, `ast.parse` overflows the C stack on deeply nested input. `symtable` raises instead.
            if sys.version_info < (3, 11):
                symtable.symtable(text, "<source>", "exec")
            return ast.parse(text)
    except SyntaxError as error:
        raise SourceError(f"does not parse: line {error.lineno or 1}: {error.msg}") from error
    except ValueError as error:
        raise SourceError(f"does not parse: {error}") from error
    except (RecursionError, MemoryError) as error:
        raise SourceError(_TOO_DEEP) from error


def _words_within_nesting_limit(tree: ast.Module) -> frozenset[str]:
    """Every name, attribute, keyword and imported module part in the file."""
    words: set[str] = set()
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        for node in level:
            if isinstance(node, ast.Name):
                words.add(node.id)
            elif isinstance(node, ast.Attribute):
                words.add(node.attr)
            elif isinstance(node, ast.keyword):
                words.add(node.arg or "")
            elif isinstance(node, ast.alias):
                words.update(node.name.split("."))
            elif isinstance(node, ast.ImportFrom):
                words.update((node.module or "").split("."))
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return frozenset(words)
    raise SourceError(_TOO_DEEP)
