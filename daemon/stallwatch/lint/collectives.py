"""Recognises and records calls that communicate: collectives, and calls such as `backward()` that contain one."""

import ast

from stallwatch.lint import catalog
from stallwatch.lint.flow import Block, Flow, SiteKind, branch
from stallwatch.lint.frame import Frame, path_of, text_of
from stallwatch.lint.invocation import UNNAMED_GROUP, Argument, Call, group_of, mark_agreed
from stallwatch.lint.values import (
    AGREED,
    PARALLEL_MODELS,
    UNKNOWN,
    Cause,
    Graph,
    Kind,
    Origin,
    Value,
    keyed,
)


def recognise(frame: Frame, call: Call) -> Value | None:
    """If the call belongs to a distributed library, records its collective and returns its result. Otherwise None."""
    for recogniser in (_torch_distributed, _parallel_model, _backward, _framework):
        if (result := recogniser(frame, call)) is not None:
            return result
    return None


def _torch_distributed(frame: Frame, call: Call) -> Value | None:
    dotted, name = call.callee.imported, call.name
    if not catalog.DISTRIBUTED_MODULE.match(dotted):
        return None
    if name in catalog.GROUP_POSITION and ".rpc." not in dotted:
        group, parameter = group_of(call.argument(catalog.GROUP_POSITION[name], "group"))
        frame.add_collective(name, call.line, SiteKind.EXPLICIT, group or _unpacked_group(call), parameter)
        if not catalog.SAME_RESULT_ON_ALL_RANKS.match(name):
            return UNKNOWN
        if output := call.argument(0, *catalog.OUTPUT_KEYWORDS):
            for node in output.node.elts if isinstance(output.node, ast.List) else [output.node]:
                mark_agreed(frame, _storage(node))
        return AGREED
    if name in catalog.NEW_GROUP:
        return _new_group(frame, call)
    if name in catalog.CHECKPOINT and "checkpoint" in dotted:
        if call.option("no_dist", False) is False:
            group, parameter = group_of(call.keywords.get("process_group"))
            frame.add_collective(f"distributed checkpoint {name}", call.line, SiteKind.EXPLICIT, group, parameter)
        return UNKNOWN
    if name in catalog.STATE_DICT:
        gathers = any(value.kind is Kind.FULL_STATE for value in call.values)
        replicated = call.first.kind in (Kind.DDP, Kind.DDP_WITHOUT_BUFFERS)
        if gathers and not replicated:
            frame.add_collective("full state dict", call.line)
        return UNKNOWN
    if name == "StateDictOptions":
        return Value(kind=Kind.FULL_STATE if call.option("full_state_dict", False) else None)
    return Value(kind=Kind.WORLD) if name == "_get_default_group" else None


def _unpacked_group(call: Call) -> str:
    return UNNAMED_GROUP if call.unpacks else ""


def _storage(node: ast.expr) -> str:
    """The variable that a view such as `x[:2]` or `x.view(-1)` writes through to."""
    while not path_of(node):
        if isinstance(node, ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            node = node.func.value
        else:
            break
    return path_of(node)


def _new_group(frame: Frame, call: Call) -> Value:
    if call.option("use_local_synchronization", False) is not False:
        return UNKNOWN
    members = call.argument(0, "ranks") if call.name == "new_group" else None
    # The members are part of the name, so that creating a different group in the other branch does not match.
    name = f"new_group({text_of(members.node)})" if members else call.name
    with frame.arm() as creation:
        frame.add_collective(name, call.line, SiteKind.NEW_GROUP)
    guard = frame.guard(members.node, members.value) if members else None
    frame.steps += [branch(guard, creation.block, Block())] if guard else creation.block.steps
    if members and len(members.value.items) == 1:
        return Value(kind=Kind.SOLO)
    everyone = members is None or members.value.kind is Kind.EVEN or members.value.constant == (None,)
    return Value(kind=Kind.WORLD) if call.name == "new_group" and everyone else UNKNOWN


def _parallel_model(frame: Frame, call: Call) -> Value | None:
    if call.callee.kind in PARALLEL_MODELS or (call.subject.kind in PARALLEL_MODELS and call.name == "forward"):
        model = call.callee if call.callee.kind in PARALLEL_MODELS else call.subject
        if model.kind is not Kind.DDP_WITHOUT_BUFFERS:
            label = "DDP forward" if model.kind is Kind.DDP else "FSDP forward"
            has_buffers = frame.facts.mentions_buffers and not model.bufferless
            kind = SiteKind.TRAINING_FORWARD if model.kind is Kind.DDP and not has_buffers else SiteKind.MODEL
            frame.add_collective(label, call.line, kind, model.group)
        origin = Origin(Cause.DATA, call.line)
        frame.add_flow(Flow(hazard=origin))
        return Value(origin, graph=Graph.PARALLEL, group=model.group)
    if call.name in catalog.WRAPPERS:
        return _wrap(frame, call)
    if call.name == "state_dict_type" and call.positional and (path := path_of(call.positional[0].node)):
        frame.assign(path, call.first._replace(kind=Kind.FSDP))  # only an FSDP model is given to it
        return UNKNOWN
    if call.name in catalog.FSDP_FUNCTIONS or (call.subject.kind is Kind.FSDP and call.name in catalog.FSDP_METHODS):
        frame.add_collective(f"FSDP {call.name}", call.line, group=call.subject.group or call.first.group)
        return AGREED
    joins_model = call.name == "join" and call.subject.constant is None and not call.positional
    if joins_model or call.name in ("Join", "join_uneven_inputs"):
        return Value(
            kind=Kind.JOIN if call.option("throw_on_early_termination", False) is False else Kind.THROWING_JOIN
        )
    return None


def _wrap(frame: Frame, call: Call) -> Value:
    frame.facts.wraps_a_model = True
    kind = catalog.WRAPPERS[call.name]
    if kind is Kind.DDP and call.option("broadcast_buffers", True) is False:
        kind = Kind.DDP_WITHOUT_BUFFERS
    group, _ = group_of(call.keywords.get("process_group") or call.keywords.get("device_mesh"))
    if (mesh := call.keywords.get("mesh")) and isinstance(mesh.node, ast.Subscript):
        group = text_of(mesh.node)
    model = Value(kind=kind, instance_of=call.first.instance_of, bufferless=call.first.bufferless, group=group)
    if kind is Kind.FSDP2:
        if call.positional and (path := path_of(call.positional[0].node)):
            frame.assign(path, model)
    elif kind is not Kind.FSDP:
        frame.add_collective("DDP construction", call.line, group=group or _unpacked_group(call))
    return model


def _backward(frame: Frame, call: Call) -> Value | None:
    if call.name not in ("backward", "manual_backward") or call.receiver is None:
        return None
    by_framework = call.subject.kind is Kind.RUNTIME or call.name == "manual_backward"
    loss = call.first if by_framework or call.subject.imported else call.subject
    if by_framework or loss.graph is Graph.PARALLEL:
        frame.add_collective("backward", call.line, SiteKind.MODEL, loss.group)
    elif loss.graph is Graph.UNKNOWN and (frame.facts.wraps_a_model or frame.facts.words & catalog.DISTRIBUTED_WORDS):
        frame.add_collective("backward", call.line, SiteKind.PRESUMED_MODEL)
    return UNKNOWN


def _framework(frame: Frame, call: Call) -> Value | None:
    name, dotted = call.name, call.callee.imported
    runtime = call.subject.kind is Kind.RUNTIME
    if name in catalog.RUNTIME_CLASSES:
        return Value(kind=Kind.RUNTIME)
    if dotted.startswith("torchmetrics.") and name[:1].isupper():
        return Value(kind=Kind.METRIC if call.option("sync_on_compute", True) else None)
    if runtime and name in ("prepare", "prepare_model", "setup", "setup_module") and call.positional:
        prepared = [_prepared(frame, argument) for argument in call.positional]
        return prepared[0] if len(prepared) == 1 else Value(items=keyed(enumerate(prepared)))
    if call.option("sync_dist", False) and call.option("rank_zero_only", False) is False:
        group, parameter = group_of(call.keywords.get("sync_dist_group"))
        frame.add_collective("log(sync_dist=True)", call.line, SiteKind.EXPLICIT, group, parameter)
        return UNKNOWN

    on_self = call.receiver is not None and path_of(call.receiver.node) == "self"
    if call.subject.kind is Kind.METRIC and name == "compute":
        frame.add_collective("torchmetrics compute", call.line)
    elif (
        name in catalog.WORLD_METHODS
        or (name in catalog.RUNTIME_METHODS and (runtime or dotted.startswith("accelerate.")))
        or (name == "save" and call.receiver and path_of(call.receiver.node).endswith("fabric"))
        or (name == "all_gather" and on_self)
    ):
        label = "barrier" if name == "wait_for_everyone" else name
        frame.add_collective(label, call.line, SiteKind.EXPLICIT, *group_of(call.keywords.get("group")))
    elif name in catalog.GROUP_METHODS:
        whole_job = name == "full_tensor" or (name == "barrier" and not call.values and call.callee.imported != "")
        frame.add_collective(name, call.line, group="" if whole_job else UNNAMED_GROUP)
    else:
        return None
    if catalog.SAME_RESULT_ON_ALL_RANKS.match(name) and call.positional and not runtime and not on_self:
        mark_agreed(frame, _storage(call.positional[0].node))
    return AGREED


def _prepared(frame: Frame, argument: Argument) -> Value:
    """What `prepare` or `setup` returns for an argument.

    Accelerate and Fabric wrap models, and give loaders equal lengths.
    """
    if argument.value.kind is Kind.MODULE or path_of(argument.node).endswith(("model", "net")):
        frame.facts.wraps_a_model = True
        return Value(kind=Kind.DDP, instance_of=argument.value.instance_of)
    return argument.value._replace(uneven=None)
