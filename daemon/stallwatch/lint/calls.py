"""Works out what a call returns.

It tries the file's own functions first, then the libraries that lint knows, and otherwise makes a cautious guess.
"""

import ast

from stallwatch.lint import catalog, collectives
from stallwatch.lint.flow import RAISES, Exit, Flow, SiteKind, leaves
from stallwatch.lint.frame import Frame, path_of
from stallwatch.lint.invocation import Argument, Call, group_of, invoke, mark_agreed
from stallwatch.lint.scopes import Class, Scope
from stallwatch.lint.values import (
    AGREED,
    PARALLEL_MODELS,
    UNKNOWN,
    Cause,
    Graph,
    Kind,
    Origin,
    Value,
    derived,
    element,
    keyed,
)

_RANDOM_LIBRARIES = ("random", "numpy.random", "torch")
_MODEL_VIEWS = frozenset({"to", "cuda", "cpu", "train", "eval", "half", "float", "bfloat16", "to_empty", "compile"})
_SET_METHODS = frozenset({"union", "intersection", "difference", "symmetric_difference"})


def result_of(frame: Frame, call: Call) -> Value:
    """The call's result. Collectives inside the call are recorded in `frame`."""
    for meaning in (_own_code, collectives.recognise, _process_exit, _rank, _clock_or_random, _sequence, _model):
        if (result := meaning(frame, call)) is not None:
            return result
    return _unknown_code(frame, call)


def _own_code(frame: Frame, call: Call) -> Value | None:
    callee, subject = call.callee, call.subject
    if isinstance(callee.definition, Class):
        return _construct(frame, call, callee.definition)
    if isinstance(callee.definition, Scope):
        function = callee.definition
        through_class = isinstance(subject.definition, Class) and "classmethod" not in function.decorators
        instance = None if through_class else call.receiver or Argument(call.node, UNKNOWN)
        result = invoke(frame, call, function, instance)
        # `def is_main(): return helpers.process_number() == 0` is still a rank test.
        return (result.kind is Kind.OPAQUE and catalog.by_name(call.name, call.line)) or result
    if callee.instance_of and callee.kind not in PARALLEL_MODELS:
        method = callee.instance_of.method("__call__") or callee.instance_of.method("forward")
        if method:
            result = invoke(frame, call, method, Argument(call.node, callee))
            if callee.kind is not Kind.MODULE:
                return result
            return derived([result, Value(graph=Graph.LOCAL), *([] if result.agreed else call.values)])
    if isinstance(call.node, ast.Call) and _is_decorated_function(frame.scope, call.node.func):
        frame.add_collective("<decorated>", call.line, SiteKind.DECORATED)
    return None


def _is_decorated_function(scope: Scope, callee: ast.expr) -> bool:
    return isinstance(callee, ast.Name) and scope.parent is not None and [callee.id] == scope.parent.positional[-1:]


def _construct(frame: Frame, call: Call, defined: Class) -> Value:
    bases = {name for ancestor in defined.lineage for name in ancestor.base_names[:8]}
    kind = Kind.MODULE if "Module" in bases else None
    if "Metric" in bases and "torchmetrics" in frame.facts.words:
        kind = Kind.METRIC if call.option("sync_on_compute", True) else None
    instance = Value(kind=kind, instance_of=defined)
    if initialiser := defined.method("__init__"):
        invoke(frame, call, initialiser, Argument(call.node, instance))
    else:
        for name, argument in [*zip(defined.fields, call.positional, strict=False), *call.keywords.items()]:
            frame.facts.shared.add(defined, name, argument.value)
    iterator = defined.method("__iter__")
    summary = frame.facts.summaries.get(iterator) if iterator else None
    return instance._replace(uneven=summary.result.uneven) if summary else instance


def _process_exit(frame: Frame, call: Call) -> Value | None:
    if call.callee.imported not in ("sys.exit", "os._exit", "exit", "quit", "os.abort"):
        return None
    # A failing status makes the launcher end the job; a clean one leaves the other ranks waiting.
    clean = call.name != "abort" and (not call.positional or call.first.constant in ((0,), (None,)))
    frame.add_flow(leaves(Exit.RETURN) if clean else RAISES)
    return UNKNOWN


def _rank(frame: Frame, call: Call) -> Value | None:
    if call.callee.imported in ("os.getenv", "os.environ.get"):
        return environment_variable(call.first, call.line)
    named = catalog.by_name(call.name, call.line)
    if named is None or named.kind in (Kind.LOADER, Kind.RUNTIME):
        return None
    if call.name == "get_global_rank" and len(call.values) > 1:  # translates any rank, not this one
        return derived(call.values[1:])
    group, _ = group_of(call.argument(0, "group"))
    if named.kind is Kind.RANK and named.varies and group:
        return named._replace(varies=named.varies._replace(within=group))
    return named


def environment_variable(key: Value, line: int) -> Value:
    """The value of an environment variable, guessed from its name, such as RANK."""
    name = key.constant[0] if key.constant else None
    return (isinstance(name, str) and catalog.by_name(name, line)) or UNKNOWN


def _clock_or_random(frame: Frame, call: Call) -> Value | None:
    dotted, seeded_equally = call.callee.imported, frame.facts.seeded_equally
    if catalog.CLOCK.fullmatch(dotted):
        return Value(Origin(Cause.CLOCK, call.line))
    library = dotted.rpartition(".")[0]
    random = Value(Origin(Cause.RANDOM, call.line))
    same_seed = bool(call.values) and derived(call.values).varies is None
    if catalog.SEEDS_EVERYTHING.fullmatch(call.name):
        seeded = list(_RANDOM_LIBRARIES)
        same_seed = derived(call.values).varies is None and not call.option("device_specific", False)
    else:
        seeded = [library] if call.name in ("seed", "manual_seed") and library in _RANDOM_LIBRARIES else []
    for name in seeded:
        seeded_equally[name] = seeded_equally.get(name, True) and same_seed
        frame.seeded_equally[name] = same_seed
    if seeded:
        return UNKNOWN
    if library in ("random", "numpy.random") and call.name in catalog.GENERATORS:
        return UNKNOWN if same_seed else random
    if library in ("random", "numpy.random") or catalog.TORCH_RANDOM.fullmatch(dotted):
        alike = frame.seeded_equally.get(library, seeded_equally.get(library)) or "generator" in call.keywords
        return (UNKNOWN if alike else random)._replace(kind=Kind.EVEN if call.first.kind is Kind.EVEN else None)
    return random if catalog.ENTROPY.fullmatch(dotted) else None


def _sequence(frame: Frame, call: Call) -> Value | None:
    name, first, subject = call.name, call.first, call.subject
    if call.receiver and (name == "keys" or not subject.imported):
        return _sequence_method(frame, call, call.receiver)
    if name in ("range", "trange", "arange"):
        return _range([argument.value for argument in call.positional])
    if name in ("set", "frozenset"):
        # Integers hash to themselves, so their order is the same in every process.
        numbers = first.kind in (Kind.RANGE, Kind.EVEN)
        return Value(first.varies, first.uneven, kind=None if numbers else Kind.SET)
    if name in catalog.SEQUENCE_VIEWS:
        return first._replace(constant=None, parameter="")
    if name == "sorted":
        return Value(first.varies, first.uneven, first.agreed)
    if name == "len":
        return size_of(first)
    if name in ("enumerate", "zip"):
        columns = [Value(kind=Kind.RANGE), first] if name == "enumerate" else [each.value for each in call.positional]
        row = keyed(enumerate(element(column, call.line) for column in columns))
        if first.kind is Kind.SET:
            return Value(kind=Kind.SET)
        # Zipping with something of a fixed length is a common way to make the length equal on all ranks.
        uneven = first.uneven if name == "enumerate" or all(column.uneven for column in columns) else None
        return Value(uneven=uneven, kind=Kind.ROWS, items=row)
    if name in ("islice", "cycle"):
        strided = name == "islice" and len(call.positional) == 4
        uneven = call.positional[1].value.varies if strided and first.kind is not Kind.EVEN else None
        return Value(first.varies, uneven, kind=Kind.LOADER if first.kind is Kind.LOADER else None)
    if name == "next":
        item = element(first, call.line)
        if origin := first.uneven or item.varies:
            frame.add_flow(Flow(hazard=origin._replace(exhausts=first.uneven is not None)))
        if len(call.positional) > 1:
            return item._replace(varies=first.uneven, kind=Kind.CHOSEN) if first.uneven else item._replace(kind=None)
        return item
    if name.endswith("DataLoader"):
        dataset = call.argument(0, "dataset")
        return Value(uneven=dataset.value.uneven if dataset else None, kind=Kind.LOADER)
    if name in ("TensorDataset", "Subset"):
        return Value(uneven=next((value.uneven for value in call.values if value.uneven), None))
    return None


def _sequence_method(frame: Frame, call: Call, receiver: Argument) -> Value | None:
    name, subject = call.name, receiver.value
    if name in ("size", "numel", "nelement"):
        return size_of(subject)
    if name == "keys":
        return Value(uneven=subject.uneven, kind=Kind.KEYS)
    if name == "items":
        row = keyed(enumerate([UNKNOWN, derived([subject])._replace(instance_of=subject.holds)]))
        return Value(uneven=subject.uneven, kind=Kind.ROWS, items=row)
    if name == "values" and subject.holds:
        return subject
    if subject.kind is Kind.SET and (name in _SET_METHODS or name == "copy"):
        return Value(kind=Kind.SET)
    path = path_of(receiver.node)
    if name == "sort" and path and subject.kind is Kind.SET:
        frame.assign(path, subject._replace(kind=None))
        return UNKNOWN
    # `update` and `add` also feed objects such as meters, whose other attributes stay as they were.
    if name in catalog.MUTATORS and path and subject.kind not in (Kind.METRIC, Kind.RUNTIME):
        if name in ("update", "add") and subject.kind is not Kind.SET:
            return UNKNOWN
        content = derived([subject, *call.values])
        kind = Kind.GROWN if name in ("append", "extend") else subject.kind
        constant = call.first.constant if name == "fill_" else None
        appends = subject.appends + (kind is Kind.GROWN)
        frame.assign(path, content._replace(kind=kind, uneven=subject.uneven, constant=constant, appends=appends))
        return content
    return None


def size_of(value: Value) -> Value:
    """The value of `len(x)`, `x.shape` or `x.size()`."""
    if value.uneven:
        return Value(value.uneven)
    if value.varies and value.varies.cause is Cause.DATA and value.kind is not Kind.GROWN:
        return Value(uneven=value.varies, kind=Kind.SIZE)
    return Value(agreed=value.agreed, kind=Kind.EVEN if value.kind is Kind.EVEN else None)


def _range(bounds: list[Value]) -> Value:
    start, stop = (bounds[0], bounds[1]) if len(bounds) > 1 else (UNKNOWN, bounds[0] if bounds else UNKNOWN)
    whole = stop.kind is Kind.EVEN and (len(bounds) == 1 or start.constant == (0,)) and len(bounds) < 3
    uneven = uneven_slice(start, stop, strided=len(bounds) > 2)
    return Value(start.varies, uneven, kind=Kind.EVEN if whole else Kind.RANGE)


def uneven_slice(start: Value, stop: Value, *, strided: bool) -> Origin | None:
    """Why the length of `start:stop` differs between ranks, or None.

    If both ends differ, the length usually does not.
    """
    if (start.varies and stop.varies) or (strided and stop.kind is Kind.EVEN):
        return None
    return start.varies or stop.varies


def _model(frame: Frame, call: Call) -> Value | None:
    dotted = call.callee.imported
    model = call.first if dotted == "torch.compile" else call.subject
    if call.name in _MODEL_VIEWS and (model.kind in PARALLEL_MODELS or model.kind in (Kind.MODULE, Kind.METRIC)):
        return model
    if dotted.startswith("torch.nn.") and call.name[:1].isupper() and not call.name.endswith(("Loss", "Parameter")):
        only_plain_layers = call.name == "Sequential" and all(value.bufferless for value in call.values)
        return Value(kind=Kind.MODULE, bufferless=only_plain_layers or call.name in catalog.BUFFERLESS_LAYERS)
    if call.name == "unwrap_model":
        return Value(kind=Kind.MODULE, instance_of=call.first.instance_of)
    if dotted == "super" and frame.scope.owner:
        return Value(kind=Kind.SUPER, instance_of=frame.scope.owner)
    if dotted == "functools.partial" and not call.keywords and len(call.positional) == 1:
        return call.first
    return None


def _run_callbacks(frame: Frame, call: Call) -> None:
    """Records the collectives of functions that are passed to unknown code, which may call them any number of times."""
    for value in call.values:
        if isinstance(value.definition, Scope):
            with frame.arm() as called:
                invoke(frame, Call(call.node, "", value, None, [], {}, unpacks=True), value.definition)
            frame.add_flow(Flow(called.block.flow.trace.unordered()))


def _unknown_code(frame: Frame, call: Call) -> Value:
    """Guesses the result of a function that lint cannot see.

    If an argument is rank-local data, the result is too. A rank number does not carry over, because it is mostly passed
    to choose a device or a shard.
    """
    name = call.name
    if name in catalog.TYPE_TESTS:
        return UNKNOWN
    _run_callbacks(frame, call)
    if catalog.REDUCING_NAME.search(name.lower()):
        # `meter.synchronize()` and `reduce_(x)` work in place.
        target = call.positional[0] if call.positional else call.receiver
        if target and target.value.varies and (name.endswith("_") or not call.positional):
            mark_agreed(frame, path_of(target.node))
        return AGREED
    if name in catalog.PURE_FUNCTIONS and (call.receiver is None or call.subject.imported):
        result = derived(argument.value for argument in call.positional)
        if len(call.positional) == 1 and name in ("int", "bool", "float"):
            return result._replace(kind=call.first.kind, side=call.first.side, varies=call.first.truth_varies)
        return result
    # A method's result mostly depends on its first argument. The others are usually context, as in a callback.
    about = call.values[:1] if call.receiver and not call.subject.imported else call.values
    inputs = [value for value in about if value.varies is None or value.varies.cause is Cause.DATA]
    if call.subject.kind is not Kind.CHOSEN:
        inputs.append(call.subject)
    if call.callee.kind is Kind.MODULE:
        inputs.append(Value(graph=Graph.LOCAL))
    result = derived(inputs)
    if result.varies and result.varies.cause is Cause.DATA and name != "print":
        frame.add_flow(Flow(hazard=result.varies))
    elif catalog.READING_NAME.search(name) and (shard := derived(call.values).varies):
        frame.add_flow(Flow(hazard=shard._replace(cause=Cause.DATA)))
    if name == "detach":
        return result._replace(graph=Graph.LOCAL)
    if result.varies or result.agreed:
        return result
    if catalog.LOADER_NAME.search(name):
        return Value(kind=Kind.LOADER)
    # A function that takes a loader often reduces its result over all ranks. So the result is not OPAQUE: it must not
    # count as rank-local just because it is assigned to a name such as `loss`.
    return result if any(value.kind is Kind.LOADER for value in call.values) else result._replace(kind=Kind.OPAQUE)
