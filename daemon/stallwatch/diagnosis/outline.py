"""The branches, loops and jumps of one source file, and which of its conditions can differ between ranks."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache

LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ABOUT_RANK = re.compile(r"rank|main_process|global_zero|process_zero|process_index|master|is_chief", re.IGNORECASE)
_NOT_ABOUT_RANK = re.compile(r"master_(addr|port)|lora|low_rank|(num|n)_ranks", re.IGNORECASE)


class Suspicion(IntEnum):
    """How strongly the source suggests that a condition differs between ranks."""

    NONE = 0
    NAMES_THE_RANK = 1
    FOUND_BY_LINT = 2


@dataclass(frozen=True)
class Block:
    """The lines of one function, branch, loop or `except` block. `line` is the line of its condition."""

    node: ast.AST
    line: int
    first: int
    last: int

    def __contains__(self, line: int) -> bool:
        return self.first <= line <= self.last

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, LOOPS)

    @property
    def is_handler(self) -> bool:
        return isinstance(self.node, ast.ExceptHandler)


class Outline:
    """One parsed file. A file that does not parse has no blocks."""

    def __init__(self, source: str) -> None:
        self._source = source
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._nodes = list(ast.walk(ast.parse(source.removeprefix("\ufeff"))))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self._nodes = []
        found = (block for node in self._nodes for block in _blocks_of(node))
        self._blocks = sorted(found, key=lambda block: (block.first, -block.last))

    @cached_property
    def branches(self) -> list[Block]:
        return [x for x in self._blocks if not isinstance(x.node, _FUNCTIONS) and not x.is_loop]

    @cached_property
    def jumps(self) -> list[ast.Continue | ast.Break | ast.Return]:
        found = (x for x in self._nodes if isinstance(x, (ast.Continue, ast.Break, ast.Return)))
        return sorted(found, key=lambda node: node.lineno)

    def around(self, line: int) -> list[Block]:
        """The branches and loops that hold a line within its function, the outermost first."""
        blocks: list[Block] = []
        for block in self._blocks:
            if line in block:
                blocks = [] if isinstance(block.node, _FUNCTIONS) else [*blocks, block]
        return blocks

    def function_of(self, line: int) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        """The innermost function around a line."""
        return next((x.node for x in reversed(self._blocks) if isinstance(x.node, _FUNCTIONS) and line in x), None)

    def handlers_for(self, line: int) -> list[Block]:
        """The `except` blocks of each `try` around a line, the innermost first."""
        tries = (x for x in reversed(self._nodes) if isinstance(x, ast.Try))
        around = (x for x in tries if x.body[0].lineno <= line <= (x.body[-1].end_lineno or 0))
        return [block for each in around for handler in each.handlers for block in _blocks_of(handler)]

    def suspicion(self, block: Block) -> Suspicion:
        test = block.node.test if isinstance(block.node, ast.If) else None
        if not self._linted.isdisjoint(range(block.line, ((test and test.end_lineno) or block.line) + 1)):
            return Suspicion.FOUND_BY_LINT
        return Suspicion.NAMES_THE_RANK if test and self._names_the_rank(test, self._aliases) else Suspicion.NONE

    @cached_property
    def _linted(self) -> frozenset[int]:
        from stallwatch.lint.text import lint_text  # slow to import, and dumps come without source code

        return frozenset(finding.line for finding in lint_text(self._source))

    @cached_property
    def _aliases(self) -> frozenset[str]:
        """The variables that are set from the rank itself or from a comparison with it."""
        names = set()
        for node in self._nodes:
            if isinstance(node, ast.Assign):
                target, value = node.targets[0], node.value
                are_tuples = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
                for name, each in zip(target.elts, value.elts, strict=False) if are_tuples else [(target, value)]:  # type: ignore[attr-defined]
                    read = each.func if isinstance(each, ast.Call) else each
                    is_plain = isinstance(read, (ast.Name, ast.Attribute, ast.Compare, ast.BoolOp))
                    if isinstance(name, ast.Name) and is_plain and self._names_the_rank(read, frozenset()):
                        names.add(name.id)
        return frozenset(names)

    @staticmethod
    def _names_the_rank(test: ast.AST, aliases: frozenset[str]) -> bool:
        if isinstance(test, ast.Compare) and any(isinstance(x, ast.UnaryOp) for x in test.comparators):
            return False  # `local_rank != -1` asks whether the job is distributed
        words = (x.id if isinstance(x, ast.Name) else x.attr for x in ast.walk(test) if isinstance(x, _NAMED))
        return any(x in aliases or (_ABOUT_RANK.search(x) and not _NOT_ABOUT_RANK.search(x)) for x in words)


_NAMED = (ast.Name, ast.Attribute)
outline_of = lru_cache(maxsize=16)(Outline)


def _blocks_of(node: ast.AST) -> Iterator[Block]:
    def block(body: list[ast.stmt], line: int) -> Block:
        return Block(node, line, body[0].lineno, body[-1].end_lineno or body[-1].lineno)

    if isinstance(node, ast.If):
        yield block(node.body, node.lineno)
        is_elif = len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)
        if node.orelse and not (is_elif and node.orelse[0].col_offset == node.col_offset):
            yield block(node.orelse, node.lineno)
    elif isinstance(node, LOOPS):
        yield Block(node, node.lineno, node.lineno, node.end_lineno or node.lineno)
    elif isinstance(node, (ast.ExceptHandler, *_FUNCTIONS)):
        yield block(node.body, node.lineno)
    elif isinstance(node, ast.match_case):
        yield block(node.body, node.pattern.lineno)
