"""Restores FSDP2's internal state after a probe's forward pass, which has no backward pass.

Such a pass leaves three things behind. The root module's parameters stay all-gathered, so the next forward pass would
miss an optimizer step. The recorded forward order, which drives prefetching, keeps the probe's entries. After an
exception, the state says that a pass is still running.

FSDP2's own `reset_iter_state` would not do, because it also discards accumulated gradients.
"""

from contextlib import ExitStack
from typing import Any


def forward_passes(modules: list[Any]) -> int:
    """A count that rises when any of the sharded modules runs."""
    states = filter(None, map(_state, modules))
    return sum(len(group._post_forward_indices) for state in states for group in _groups(state))


def save_state(modules: list[Any], undo: ExitStack) -> None:
    """Saves the state of the sharded modules, and adds to `undo` the steps that restore it."""
    states = {id(state): state for module in modules if (state := _state(module)) is not None}
    for state in states.values():
        to_run = set(getattr(state, "_modules_to_run_forward", ()))
        undo.callback(_restore_pass, state, state._training_state, state._state_ctx.iter_forward_root, to_run)
        undo.callback(_truncate_order, state, len(getattr(state._comm_ctx, "post_forward_order", ())))
        for group in _groups(state):
            is_sharded = group.is_sharded and not group._all_gather_result
            undo.callback(_restore_group, group, group._training_state, len(group._post_forward_indices), is_sharded)


def _state(module: Any) -> Any:
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _restore_pass(state: Any, training_state: Any, forward_root: Any, to_run: set[Any]) -> None:
    state._training_state = training_state
    state._state_ctx.iter_forward_root = forward_root
    if hasattr(state, "_modules_to_run_forward"):  # in place: its hooks hold the set
        state._modules_to_run_forward.clear()
        state._modules_to_run_forward.update(to_run)


def _truncate_order(state: Any, length: int) -> None:
    del getattr(state._comm_ctx, "post_forward_order", [])[length:]


def _restore_group(group: Any, training_state: Any, forward_passes: int, was_sharded: bool) -> None:
    group._training_state = training_state
    del group._post_forward_indices[forward_passes:]
    if was_sharded:
        group.wait_for_unshard()  # a prefetch that the probe never used
        group.reshard()
