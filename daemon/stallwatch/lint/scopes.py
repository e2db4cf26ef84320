"""The functions and classes of one file, and an order that puts callees before their callers."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_MAX_ANCESTORS = 16


@dataclass(eq=False)
class Class:
    """A class that is defined in the file."""

    name: str
    base_names: list[str]
    fields: list[str]  # annotated in its body, as in a dataclass
    methods: dict[str, Scope] = field(default_factory=dict)
    lineage: list[Class] = field(default_factory=list)  # itself, then its ancestors in this file

    def method(self, name: str, *, inherited: bool = False) -> Scope | None:
        owners = self.lineage[1:] if inherited else self.lineage
        return next((owner.methods[name] for owner in owners if name in owner.methods), None)


@dataclass(eq=False)
class Scope:
    """A function, or the module's own code."""

    name: str
    node: FunctionNode | ast.Module
    parent: Scope | None = None
    owner: Class | None = None
    positional: list[str] = field(default_factory=list)
    parameters: dict[str, ast.arg] = field(default_factory=dict)
    defaults: dict[str, ast.expr] = field(default_factory=dict)
    decorators: dict[str, ast.expr] = field(default_factory=dict)
    mentions: dict[str, None] = field(default_factory=dict)  # an ordered set, so results do not depend on hashing

    @property
    def takes_self(self) -> bool:
        return self.owner is not None and "staticmethod" not in self.decorators and bool(self.positional)


def last_name(node: ast.AST) -> str:
    """The last name in an expression: `c` for `a.b.c` and for `a.b.c(...)`."""
    if isinstance(node, ast.Call):
        node = node.func
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


class Index:
    """All functions and classes of one file."""

    def __init__(self, tree: ast.Module) -> None:
        self.module = Scope("<module>", tree)
        self.definitions: dict[ast.AST, Scope | Class] = {}
        self.classes: dict[str, Class] = {}
        self._named: dict[str, list[Scope]] = defaultdict(list)
        self._scopes: list[Scope] = []
        self._collect(tree, self.module, None)
        for definition in self.definitions.values():
            if isinstance(definition, Class):
                self._find_ancestors(definition)

    def _collect(self, parent: ast.AST, scope: Scope, owner: Class | None) -> None:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, FunctionNode):
                self._collect(node, self._add_function(node, scope, owner), None)
            elif isinstance(node, ast.ClassDef):
                fields = [last_name(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
                defined = Class(node.name, [last_name(base) for base in node.bases], fields)
                self.definitions[node] = self.classes[node.name] = defined
                self._collect(node, scope, defined)
            else:
                if isinstance(node, ast.Name | ast.Attribute):
                    scope.mentions[last_name(node)] = None
                self._collect(node, scope, owner)

    def _add_function(self, node: FunctionNode, parent: Scope, owner: Class | None) -> Scope:
        if isinstance(node, ast.Lambda):
            name, owner, decorators = "<lambda>", None, []
        else:
            name, decorators = node.name, node.decorator_list
        arguments = node.args
        positional = arguments.posonlyargs + arguments.args
        variadic = [argument for argument in (arguments.vararg, arguments.kwarg) if argument]
        defaults = [
            *zip(reversed(positional), reversed(arguments.defaults), strict=False),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        scope = Scope(
            f"{owner.name}.{name}" if owner else name,
            node,
            parent,
            owner,
            positional=[argument.arg for argument in positional],
            parameters={argument.arg: argument for argument in positional + arguments.kwonlyargs + variadic},
            defaults={argument.arg: default for argument, default in defaults if default},
            decorators={last_name(decorator): decorator for decorator in decorators},
        )
        if owner and "setter" not in scope.decorators:
            owner.methods[name] = scope
        implicit = name.startswith("__") or name == "forward"
        self._named[owner.name if owner and implicit else name].append(scope)
        self.definitions[node] = scope
        self._scopes.append(scope)
        return scope

    def _find_ancestors(self, defined: Class) -> None:
        defined.lineage.append(defined)
        for ancestor in defined.lineage:  # the list grows during the loop
            for name in ancestor.base_names[:_MAX_ANCESTORS]:
                base = self.classes.get(name)
                if base and base not in defined.lineage and len(defined.lineage) < _MAX_ANCESTORS:
                    defined.lineage.append(base)

    def callees_first(self) -> list[Scope]:
        """Returns every scope after those whose names it mentions, with the module last.

        It does not recurse, because a chain of calls may be longer than Python's recursion limit.
        """
        order: list[Scope] = []
        seen: set[Scope | str] = {self.module}
        stack: list[tuple[Scope | str, Iterator[Scope | str]]] = [(self.module, iter(self._scopes))]
        while stack:
            current, remaining = stack[-1]
            following = next((item for item in remaining if item not in seen), None)
            if following is None:
                stack.pop()
                if isinstance(current, Scope):
                    order.append(current)
                continue
            seen.add(following)
            if isinstance(following, Scope):
                stack.append((following, iter(following.mentions)))
            else:
                stack.append((following, iter(self._named.get(following, ()))))
        return order
