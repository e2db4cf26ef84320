"""Turns the statements of one function into steps, and writes a summary of the function for its callers."""

import ast
from functools import reduce

from stallwatch.lint import catalog
from stallwatch.lint.expressions import arithmetic, bind, call_method, evaluate, loop_guard
from stallwatch.lint.flow import (
    MODEL_SITE_KINDS,
    RAISES,
    Block,
    Exit,
    Flow,
    Guard,
    Loop,
    SiteKind,
    block,
    leaves,
    try_block,
)
from stallwatch.lint.frame import Arm, FileFacts, Frame, Summary, path_of
from stallwatch.lint.invocation import Argument
from stallwatch.lint.scopes import Scope, last_name
from stallwatch.lint.values import (
    MAX_ITEMS,
    OPAQUE,
    UNKNOWN,
    Cause,
    Kind,
    Origin,
    Value,
    chosen,
    derived,
    either,
    element,
)

_JOINED: dict[Kind | None, frozenset[SiteKind]] = {Kind.JOIN: MODEL_SITE_KINDS, Kind.THROWING_JOIN: frozenset(SiteKind)}
_SILENCED = {
    "no_sync": MODEL_SITE_KINDS,
    "no_grad": frozenset({SiteKind.TRAINING_FORWARD}),
    "inference_mode": frozenset({SiteKind.TRAINING_FORWARD}),
}


def walk(facts: FileFacts, scope: Scope) -> Block:
    """Returns the function's steps, and saves its summary in `facts`."""
    frame = Frame(facts, scope)
    frame.silent = frozenset(kind for name in scope.decorators for kind in _SILENCED.get(name, ()))
    for name, parameter in scope.parameters.items():
        frame.assign(name, _parameter(facts, scope, parameter)._replace(parameter=name, constant=None))
    if isinstance(scope.node, ast.Lambda):
        frame.results.append(evaluate(frame, scope.node.body))
    else:
        _run(frame, scope.node.body)
    body = block(frame.steps)
    _save_summary(frame, body)
    return body


def _parameter(facts: FileFacts, scope: Scope, parameter: ast.arg) -> Value:
    name = parameter.arg
    if scope.takes_self and name == scope.positional[0]:
        return Value(instance_of=scope.owner)
    passed = facts.arguments.get(scope, name)
    annotation = last_name(parameter.annotation) if parameter.annotation else ""
    if passed is None or passed.kind is Kind.OPAQUE:
        if annotation in catalog.WRAPPERS:
            return Value(kind=catalog.WRAPPERS[annotation])
        if annotation in catalog.RUNTIME_CLASSES:
            return Value(kind=Kind.RUNTIME)
        if annotation in facts.index.classes:
            return Value(instance_of=facts.index.classes[annotation])
        passed = catalog.variable_by_name(name, parameter.lineno) or passed or OPAQUE
    varies, uneven = (origin and origin._replace(parameter=(scope, name)) for origin in (passed.varies, passed.uneven))
    # One caller's default group must not hide that another passes a subgroup.
    return passed._replace(varies=varies, uneven=uneven, kind=None if passed.kind is Kind.WORLD else passed.kind)


def _save_summary(frame: Frame, body: Block) -> None:
    facts, scope = frame.facts, frame.scope
    facts.variables[scope] = frame.variables
    for path, value in frame.variables.items():
        root, _, attribute = path.partition(".")
        if path in frame.globals:
            facts.shared.add(facts.index.module, path, value)
        elif attribute and (owner := frame.variables.get(root, UNKNOWN).instance_of):
            facts.shared.add(owner, attribute, value)
    result = reduce(either, frame.results) if frame.results else UNKNOWN
    if frame.yields:
        result = derived([result])._replace(uneven=frame.uneven_yields)
    flow = body.flow
    if scope.owner or frame.yields:  # a subclass may override a method that only raises
        flow = flow._replace(falls_through=True)
    facts.summaries[scope] = Summary(flow, result, tuple(frame.agrees)[:MAX_ITEMS])


def _run(frame: Frame, statements: list[ast.stmt]) -> None:
    for node in statements:
        match node:
            case ast.Expr():
                evaluate(frame, node.value)
            case ast.Assign():
                value = evaluate(frame, node.value)
                for target in node.targets:
                    bind(frame, target, value)
                    _note_alias(frame, target, [node.value])
            case ast.AnnAssign() if node.value:
                bind(frame, node.target, evaluate(frame, node.value))
            case ast.AugAssign():
                _augment(frame, node)
            case ast.If():
                _if(frame, node)
            case ast.For() | ast.AsyncFor() | ast.While():
                _loop(frame, node)
            case ast.With() | ast.AsyncWith():
                _with(frame, node)
            case ast.Match():
                _match(frame, node)
            case ast.Return():
                _return(frame, node)
            case ast.Break():
                frame.add_flow(leaves(Exit.BREAK))
            case ast.Continue():
                frame.add_flow(leaves(Exit.CONTINUE))
            case ast.Raise():
                frame.add_flow(RAISES)
            case ast.Assert():
                frame.add_flow(Flow(hazard=evaluate(frame, node.test).truth_varies))
            case ast.Import() | ast.ImportFrom():
                _import(frame, node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                frame.assign(node.name, Value(definition=frame.facts.index.definitions[node]))
            case ast.Global():
                frame.globals.update(node.names)
            case ast.Try():
                _try(frame, node)
            case _ if type(node).__name__ == "TryStar":  # absent from Python 3.10; it has the fields of Try
                _try(frame, ast.Try(**dict(ast.iter_fields(node))))


def _note_alias(frame: Frame, target: ast.expr, sources: list[ast.expr]) -> None:
    """Records which variables share memory with the target. Reducing `loss.detach()` in place also changes `loss`."""
    paths = []
    for source in sources[:MAX_ITEMS]:
        if isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute):
            source = source.func.value if source.func.attr in catalog.SHARES_MEMORY else source
        paths.append(path_of(source).removesuffix(".data"))
    frame.aliases[path_of(target)] = list(filter(None, paths))


def _import(frame: Frame, node: ast.Import | ast.ImportFrom) -> None:
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
    for alias in node.names:
        if alias.name == "*":
            frame.facts.star_imports.add(prefix[:-1])
            continue
        name = alias.name if alias.asname else alias.name.partition(".")[0]
        named = catalog.by_name(name, node.lineno) if prefix else None
        frame.assign(alias.asname or name, (named or UNKNOWN)._replace(imported=prefix + name))


def _augment(frame: Frame, node: ast.AugAssign) -> None:
    before, amount = evaluate(frame, node.target), evaluate(frame, node.value)
    value = arithmetic(node.op, before, amount)
    if amount.constant and frame.deciding and not value.varies:  # a counter that only some ranks advance
        value = Value(frame.deciding.truth_varies)
    bind(frame, node.target, value)


def _return(frame: Frame, node: ast.Return) -> None:
    value = evaluate(frame, node.value) if node.value else Value(constant=(None,))
    if frame.deciding and value.constant:
        value = chosen(frame.deciding, value, UNKNOWN)._replace(side=None)
    frame.results.append(value)
    frame.add_flow(leaves(Exit.RETURN))


def _if(frame: Frame, node: ast.If) -> None:
    test = evaluate(frame, node.test)
    before = frame.yields
    with frame.arm(test) as first:
        _run(frame, node.body)
    between = frame.yields
    with frame.arm(test) as second:
        _run(frame, node.orelse)
    skips = Exit.CONTINUE in first.block.flow.exits
    if test.truth_varies and (between - before != frame.yields - between or skips):
        frame.uneven_yields = test.truth_varies
    frame.add_branch(node.test, test, first, second)


def _match(frame: Frame, node: ast.Match) -> None:
    """Each case is compared with the last one, or with doing nothing where no case catches all."""
    subject = derived([evaluate(frame, node.subject)])
    arms: list[tuple[Value, Arm]] = []
    for case in node.cases:
        test = derived([subject, evaluate(frame, case.guard)])
        with frame.arm(test) as arm:
            _run(frame, case.body)
        arms.append((test, arm))
    last = node.cases[-1]
    catches_all = isinstance(last.pattern, ast.MatchAs) and last.pattern.pattern is None and last.guard is None
    fallback = arms.pop()[1] if catches_all else Arm()
    frame.add_alternatives(node.subject, arms, fallback)


def _loop(frame: Frame, node: ast.For | ast.AsyncFor | ast.While) -> None:
    iterable = UNKNOWN if isinstance(node, ast.While) else evaluate(frame, node.iter)
    yields = frame.yields
    # The body is walked once per pass. Its assignments in the last pass serve as those of the previous iteration.
    frame.merge(UNKNOWN, Arm(assigned=frame.facts.loop_ends.get(node, {})), Arm(), agreed_wins=False)
    with frame.arm() as body:
        if isinstance(node, ast.While):
            guard = frame.guard(node.test, evaluate(frame, node.test))
        else:
            guard = loop_guard(frame, node.iter, iterable)
            bind(frame, node.target, element(iterable, node.lineno))
            target = node.target.elts[-1] if isinstance(node.target, ast.Tuple) and node.target.elts else node.target
            _note_alias(frame, target, node.iter.elts if isinstance(node.iter, ast.Tuple | ast.List) else [node.iter])
        _run(frame, node.body)
    frame.facts.loop_ends[node] = body.assigned
    frame.merge(UNKNOWN, Arm(assigned=body.assigned), Arm())
    if guard and guard.origin and frame.yields > yields:
        frame.uneven_yields = guard.origin
    if body.block.steps:
        frame.steps.append(Loop(body.block.flow.repeated(), guard, body.block))
    if node.orelse:
        with frame.arm() as completed:
            _run(frame, node.orelse)
        frame.add_branch(node.test if isinstance(node, ast.While) else node.iter, UNKNOWN, completed, Arm())


def _with(frame: Frame, node: ast.With | ast.AsyncWith) -> None:
    outer = frame.joined, frame.silent
    suppressing = None
    for item in node.items:
        expression = item.context_expr
        manager = entered = evaluate(frame, expression)
        frame.joined |= _JOINED.get(manager.kind, frozenset())
        frame.silent |= _SILENCED.get(last_name(expression), frozenset())
        if isinstance(expression, ast.Call) and last_name(expression) == "suppress":
            suppressing = expression
        # `__exit__` runs however the body ends, so it is recorded before the body.
        for name in ("__exit__", "__enter__"):
            if manager.instance_of and (method := manager.instance_of.method(name)):
                entered = call_method(frame, Argument(expression, manager), method)
        if item.optional_vars:
            bind(frame, item.optional_vars, entered)
    if suppressing:
        with frame.arm() as body:
            _run(frame, node.body)
        frame.merge(UNKNOWN, body, Arm())
        guard = _handler_guard(frame, suppressing, suppressing.args, body.block.flow.hazard)
        frame.steps.append(try_block(body.block, Block(), [(guard, Block())]))
    else:
        _run(frame, node.body)
    frame.joined, frame.silent = outer


def _try(frame: Frame, node: ast.Try) -> None:
    position = len(frame.steps)
    with frame.arm() as body:
        _run(frame, node.body)
    for path, value in body.assigned.items():
        frame.assign(path, value)
    handlers: list[tuple[Guard | None, Arm]] = []
    for handler in node.handlers:
        caught = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type] if handler.type else []
        with frame.arm() as arm:
            _run(frame, handler.body)
        handlers.append((_handler_guard(frame, handler, caught, body.block.flow.hazard), arm))
    with frame.arm() as success:
        _run(frame, node.orelse)
    for path, value in success.assigned.items():
        frame.assign(path, value)
    for guard, arm in handlers:
        frame.merge(Value(guard.origin if guard else None), arm, Arm())
    frame.steps.append(try_block(body.block, success.block, [(guard, arm.block) for guard, arm in handlers]))
    # `finally` runs however the body ends, so its steps are moved before those of the body.
    end = len(frame.steps)
    _run(frame, node.finalbody)
    frame.steps[position:] = frame.steps[end:] + frame.steps[position:end]


def _handler_guard(
    frame: Frame, node: ast.expr | ast.ExceptHandler, caught: list[ast.expr], hazard: Origin | None
) -> Guard | None:
    """A guard for the handler if it can catch an exception that only some ranks raise."""
    names = {last_name(each) for each in caught}
    if "OutOfMemoryError" in names:
        hazard = hazard or Origin(Cause.DATA, node.lineno)
    if hazard is None or (names and names <= catalog.SHARED_EXCEPTIONS):
        return None
    if names == {"StopIteration"} and not hazard.exhausts:
        return None
    return Guard(node, hazard, joined=frame.joined)
