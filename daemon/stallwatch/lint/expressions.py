"""Works out what is known about the value of an expression, and records the collectives that it calls."""

import ast
from collections.abc import Iterable

from stallwatch.lint import calls, catalog
from stallwatch.lint.flow import Guard, Loop
from stallwatch.lint.frame import Arm, Frame, path_of, text_of
from stallwatch.lint.invocation import Argument, Call, invoke
from stallwatch.lint.scopes import Class, Scope, last_name
from stallwatch.lint.values import (
    MAX_ITEMS,
    OPAQUE,
    PARALLEL_MODELS,
    RANK_ZERO,
    UNKNOWN,
    Cause,
    Kind,
    Side,
    Value,
    chosen,
    common_class,
    derived,
    element,
    keyed,
)

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
_MAX_DOTTED_NAME = 200
_MAX_NAMED_RANK = 64  # higher ranks count as this one, so that `rank < 1000000` stays a small set
_NEGATED = (ast.NotEq, ast.NotIn, ast.IsNot, ast.GtE, ast.Gt)
_TESTS = {ast.Eq: "==", ast.NotEq: "==", ast.Lt: "<", ast.GtE: "<", ast.LtE: "<=", ast.Gt: "<="}
_MIRRORED: dict[type[ast.cmpop], type[ast.cmpop]] = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE}


def evaluate(frame: Frame, node: ast.expr | None) -> Value:
    match node:
        case None:
            return UNKNOWN
        case ast.Name():
            return frame.lookup(node.id, node.lineno)
        case ast.Constant():
            return Value(constant=(node.value,))
        case ast.Attribute():
            return _attribute(frame, node, evaluate(frame, node.value))
        case ast.Call():
            return _call(frame, node)
        case ast.Subscript():
            return _subscript(frame, node)
        case ast.Compare():
            return _compare(frame, node)
        case ast.BoolOp():
            return _short_circuit(frame, node)
        case ast.UnaryOp():
            return _unary(node, evaluate(frame, node.operand))
        case ast.BinOp():
            return arithmetic(node.op, evaluate(frame, node.left), evaluate(frame, node.right))
        case ast.IfExp():
            return _ternary(frame, node)
        case ast.Tuple() | ast.List() | ast.Set():
            return _display(node, [evaluate(frame, item) for item in node.elts])
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            entries = [(evaluate(frame, key).constant, evaluate(frame, value)) for key, value in pairs]
            items = keyed((key[0], value) for key, value in entries if key)
            return Value(items=items, holds=common_class(value for _, value in entries))
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
            return _comprehension(frame, node)
        case ast.NamedExpr():
            value = evaluate(frame, node.value)
            bind(frame, node.target, value)
            return value
        case ast.Lambda():
            return Value(definition=frame.facts.index.definitions[node])
        case ast.Yield() | ast.YieldFrom():
            return _yield(frame, node)
        case ast.Await():
            return evaluate(frame, node.value)
    children = [evaluate(frame, child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return UNKNOWN if isinstance(node, ast.JoinedStr) else derived(children)


def bind(frame: Frame, target: ast.expr, value: Value) -> None:
    """Assigns a value to the target of an assignment, a loop or a `with`."""
    if isinstance(target, ast.Tuple | ast.List):
        rest = value._replace(items=()) if value.kind in (Kind.OPAQUE, Kind.BATCH) else derived([value])
        for position, part in enumerate(target.elts):
            bind(frame, part, value.item(position) or rest)
    elif isinstance(target, ast.Starred):
        bind(frame, target.value, UNKNOWN)
    elif path := path_of(target):
        if value.kind is Kind.OPAQUE and (named := catalog.variable_by_name(last_name(target), target.lineno)):
            value = named._replace(graph=value.graph)
        frame.assign(path, value)
    elif isinstance(target, ast.Subscript) and (path := path_of(target.value)):
        container = evaluate(frame, target.value)
        if value.varies or value.agreed:
            frame.assign(path, derived([value] if value.agreed else [container, value]))
        elif value.constant and isinstance(target.slice, ast.Constant) and not container.varies:
            frame.assign(path, value)  # `flag[0] = 1`


def _attribute(frame: Frame, node: ast.Attribute, base: Value) -> Value:
    name = node.attr
    named = catalog.by_name(name, node.lineno)
    known = frame.variables.get(path_of(node))
    owner = base.instance_of or base.definition
    if known is None and isinstance(owner, Class) and not (base.kind in PARALLEL_MODELS and name == "forward"):
        known = _member(frame, node, base, owner)
    if known and (known.definition or known.varies or known.uneven or named is None):
        return known
    if base.imported:
        dotted = f"{base.imported[:_MAX_DOTTED_NAME]}.{name}"
        return named._replace(imported=dotted) if named and named.varies else Value(imported=dotted)
    if named:
        return named
    if name == "module" and base.kind in PARALLEL_MODELS:
        return Value(kind=Kind.MODULE, instance_of=base.instance_of)
    if name == "shape":
        return calls.size_of(base)
    if name in catalog.LAYOUT_ATTRIBUTES or base.kind is Kind.CHOSEN:
        return UNKNOWN
    return derived([base]) if base.varies or base.agreed or base.graph else OPAQUE


def _member(frame: Frame, node: ast.Attribute, base: Value, owner: Class) -> Value | None:
    method = owner.method(node.attr, inherited=base.kind is Kind.SUPER)
    if method is None:
        found = (frame.facts.shared.get(ancestor, node.attr) for ancestor in owner.lineage)
        return next(filter(None, found), None)
    if "property" in method.decorators or "cached_property" in method.decorators:
        return call_method(frame, Argument(node.value, base), method)
    return Value(definition=method)


def call_method(frame: Frame, instance: Argument, method: Scope) -> Value:
    """Applies a call that is implicit in the source: a property, `__enter__` or `__exit__`."""
    return invoke(frame, Call(instance.node, method.name, UNKNOWN, instance, [], {}), method, instance)


def _call(frame: Frame, node: ast.Call) -> Value:
    receiver = None
    if isinstance(node.func, ast.Attribute):
        receiver = Argument(node.func.value, evaluate(frame, node.func.value))
        callee = _attribute(frame, node.func, receiver.value)
    else:
        callee = evaluate(frame, node.func)
    positional = [Argument(argument, evaluate(frame, argument)) for argument in node.args]
    keywords = {each.arg or "**": Argument(each.value, evaluate(frame, each.value)) for each in node.keywords}
    unpacks = "**" in keywords or any(isinstance(argument, ast.Starred) for argument in node.args)
    name = callee.imported.rpartition(".")[2] or last_name(node.func)
    return calls.result_of(frame, Call(node, name, callee, receiver, positional, keywords, unpacks))


def _subscript(frame: Frame, node: ast.Subscript) -> Value:
    base = evaluate(frame, node.value)
    if isinstance(node.slice, ast.Slice):
        start, stop, step = (evaluate(frame, part) for part in (node.slice.lower, node.slice.upper, node.slice.step))
        limit = stop if node.slice.upper else Value(kind=base.kind)
        uneven = calls.uneven_slice(start, limit, strided=step != UNKNOWN)
        if node.slice.upper is None:  # with an upper bound, all ranks are assumed to get the same length
            uneven = uneven or base.uneven
        sharded = start.varies._replace(cause=Cause.DATA) if start.varies else None
        kind = Kind.EVEN if stop.kind is Kind.EVEN and node.slice.lower is None else None
        return base if base.kind is Kind.SIZE else Value(base.varies or sharded, uneven, base.agreed, kind, base.graph)
    index = evaluate(frame, node.slice)
    if base.imported == "os.environ":
        return calls.environment_variable(index, node.lineno)
    if base.agreed and not index.varies:
        return derived([base])
    if known := frame.variables.get(path_of(node)) or (index.constant and base.item(index.constant[0])):
        return known
    if base.kind is Kind.SIZE:
        return base
    if base.kind is Kind.CHOSEN:
        return UNKNOWN
    if index.constant and isinstance(key := index.constant[0], str) and not (base.varies or base.holds):
        return catalog.by_name(key, node.lineno) or OPAQUE
    kind = Kind.MODULE if base.kind is Kind.MODULE else None
    return derived([base, index])._replace(kind=kind, instance_of=base.holds)


def _compare(frame: Frame, node: ast.Compare) -> Value:
    operands = [evaluate(frame, operand) for operand in (node.left, *node.comparators)]
    if len(operands) > 2:
        return derived(operands)
    left, right = operands
    operator = type(node.ops[0])
    if left.constant and operator not in (ast.In, ast.NotIn):
        left, right, operator = right, left, _MIRRORED.get(operator, operator)
    holds = operator not in _NEGATED
    if right.constant == (None,):
        if left.kind not in (Kind.CHOSEN, Kind.BATCH):
            return UNKNOWN
        return Value(left.varies, side=left.side.opposite() if left.side and holds else left.side)
    if left.kind is Kind.SIZE:
        empty = right.constant == (0,) or (right.constant == (1,) and _TESTS.get(operator) == "<")
        return Value(left.uneven if empty else None)
    if operator in (ast.In, ast.NotIn) and left.constant and isinstance(left.constant[0], str):
        return UNKNOWN  # a batch usually has the same keys on every rank
    result = derived(operands)
    if left.kind is Kind.EVEN and _TESTS.get(operator) == "==" and (size := _as_number(right) or 0) > 1:
        frame.facts.world_size = size
    if result.varies is None:
        return result
    named: Iterable[int | str] = ()
    if left.kind is Kind.RANK:
        test = _TESTS.get(operator, "in")
        bounds = [_as_number(each) for each in ([item for _, item in right.items] or [right])]
        if bounds == [-1] or (bounds == [0] and test == "<") or (right.kind is Kind.EVEN and test == "<"):
            return UNKNOWN  # such a test only asks whether the job is distributed
        if (set(bounds) - {-1} == {0}) or (bounds == [1] and test == "<"):
            return result._replace(side=Side(RANK_ZERO, holds))
        if numbers := [] if None in bounds else [min(bound or 0, _MAX_NAMED_RANK) for bound in bounds]:
            named = numbers if test in ("==", "in") else range(numbers[0] + (test == "<="))
        elif test == "==" and not right.varies:
            named = [text_of(node.comparators[0])]
    spelling = f"{text_of(node.left)} {_TESTS.get(operator, 'in')} {text_of(node.comparators[0])}"
    return result._replace(side=Side(spelling, holds, frozenset(named)))


def _as_number(value: Value) -> int | None:
    constant = value.constant[0] if value.constant else None
    if constant in ("0", "-1"):  # environment variables are often compared as text
        return int(str(constant))
    return constant if isinstance(constant, int) else None


def _unary(node: ast.UnaryOp, operand: Value) -> Value:
    if isinstance(node.op, ast.Not):
        if operand.truth_varies is None:
            return Value(agreed=operand.agreed)
        return Value(operand.truth_varies, side=(operand.side or Side(text_of(node.operand))).opposite())
    if isinstance(node.op, ast.USub) and operand.constant and isinstance(operand.constant[0], int):
        return Value(constant=(-operand.constant[0],))
    return derived([operand])


def arithmetic(operator: ast.operator, left: Value, right: Value) -> Value:
    kinds = (left.kind, right.kind)
    result = derived([left, right])
    if {Kind.SET, Kind.KEYS} & set(kinds) and isinstance(operator, ast.BitOr | ast.BitAnd | ast.BitXor | ast.Sub):
        return result._replace(kind=Kind.SET)
    if isinstance(operator, ast.Mod) and right.kind is Kind.EVEN:
        return result._replace(kind=Kind.REMAINDER)
    multiple = isinstance(operator, ast.Mult) and Kind.EVEN in kinds
    if multiple or (isinstance(operator, ast.Sub) and right.kind is Kind.REMAINDER):
        return result._replace(kind=Kind.EVEN)
    return result._replace(kind=Kind.OPAQUE) if Kind.OPAQUE in kinds and not result.truth_varies else result


def _short_circuit(frame: Frame, node: ast.BoolOp) -> Value:
    operands = [evaluate(frame, node.values[0])]
    deciding, deciding_node = operands[0], node.values[0]
    for operand in node.values[1:]:
        with frame.arm(deciding) as reached:
            operands.append(evaluate(frame, operand))
        arms = (reached, Arm()) if isinstance(node.op, ast.And) else (Arm(), reached)
        frame.add_branch(deciding_node, deciding, *arms)
        if deciding.truth_varies is None:
            deciding, deciding_node = operands[-1], operand
    result = derived(operand._replace(varies=operand.truth_varies) for operand in operands)
    if isinstance(node.op, ast.And):
        return result._replace(side=deciding.side)
    widened = sum(operand.truth_varies is not None for operand in operands) > 1  # `rank == 0 or rank == 1`
    return result._replace(side=None if widened else deciding.side, parameter=operands[0].parameter)


def _ternary(frame: Frame, node: ast.IfExp) -> Value:
    test = evaluate(frame, node.test)
    with frame.arm(test) as first:
        if_true = evaluate(frame, node.body)
    with frame.arm(test) as second:
        if_false = evaluate(frame, node.orelse)
    frame.add_branch(node.test, test, first, second)
    return chosen(test, if_true, if_false)


def _display(node: ast.Tuple | ast.List | ast.Set, items: list[Value]) -> Value:
    result = derived(items)._replace(holds=common_class(items))
    numbers = bool(items) and all(item.constant and isinstance(item.constant[0], int) for item in items)
    if isinstance(node, ast.Set):
        return result if numbers or len(items) < 2 else result._replace(kind=Kind.SET)
    if len(items) > MAX_ITEMS or any(isinstance(item, ast.Starred) for item in node.elts):
        return result
    result = result._replace(items=keyed(enumerate(items)))
    if numbers:
        return result._replace(kind=Kind.RANGE, constant=(tuple(item.constant for item in items),))
    return result


def loop_guard(frame: Frame, node: ast.expr, iterable: Value) -> Guard | None:
    """A guard for the loop if its length or its order can differ between ranks."""
    if iterable.uneven and iterable.kind is not Kind.SIZE:
        return Guard(node, iterable.uneven, joined=frame.joined)
    return Guard(node, None) if iterable.kind is Kind.SET else None


def _comprehension(frame: Frame, node: Comprehension) -> Value:
    """Treats a comprehension as one loop, however many clauses it has, to limit the depth of recursion."""
    iterable = evaluate(frame, node.generators[0].iter)
    guard = loop_guard(frame, node.generators[0].iter, iterable)
    unordered = iterable.kind is Kind.SET or isinstance(node, ast.SetComp)
    with frame.arm() as body:
        for position, clause in enumerate(node.generators):
            if position:
                iterable = evaluate(frame, clause.iter)
                guard = guard or loop_guard(frame, clause.iter, iterable)
            bind(frame, clause.target, element(iterable, node.lineno))
            for condition in clause.ifs:
                guard = frame.guard(condition, evaluate(frame, condition)) or guard
        parts = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        values = [evaluate(frame, part) for part in parts]
    if body.block.steps:
        frame.steps.append(Loop(body.block.flow.repeated(), guard, body.block))
    even = iterable.kind is Kind.EVEN and not any(clause.ifs for clause in node.generators)
    kind = Kind.SET if unordered else Kind.EVEN if even else None
    return derived(values)._replace(uneven=guard.origin if guard else None, kind=kind, holds=values[-1].instance_of)


def _yield(frame: Frame, node: ast.Yield | ast.YieldFrom) -> Value:
    value = evaluate(frame, node.value)
    frame.results.append(derived([value]))
    if isinstance(node, ast.YieldFrom) and value.uneven:
        frame.uneven_yields = value.uneven
    frame.yields += 1
    return UNKNOWN
