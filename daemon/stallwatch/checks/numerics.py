"""Watches the loss, the gradient norm and a GradScaler's scale."""

import math
from functools import partial
from typing import Any

from stallwatch.checks import channel
from stallwatch.hook import readback
from stallwatch.model.checks import BadNumber, Breach

COLLAPSED_SCALE = 1.0


class NumericsWatch:
    """The state behind `watch_numerics`: the step count, and since when the loss scale has been falling."""

    def __init__(self) -> None:
        self._calls = 0
        self._scale = math.nan
        self._falling_since: int | None = None
        self._throttle = channel.Throttle()

    def observe(self, loss: Any, grad_norm: Any, scaler: Any, step: int | None) -> None:
        try:
            if readback.is_tracing():
                return
            self._calls += 1
            # get_scale() would wait for the device.
            scale = scaler._scale if scaler is not None and scaler.is_enabled() else None
            values = [_scalar(loss), _scalar(grad_norm), _scalar(scale)]
            readback.read(values, partial(self._check, self._calls if step is None else int(step)))
        except Exception as error:
            if self._throttle.allows("error"):
                channel.send(Breach("numerics", f"watch_numerics cannot read its arguments: {error!r:.200}"))

    def _check(self, step: int, values: list[Any]) -> None:
        loss, grad_norm, scale = values
        if loss is not None and not math.isfinite(loss):
            self._report(BadNumber("loss", step, str(loss)))
        if scale is not None:
            # With a scaler, a non-finite gradient norm is normal: it overflows on purpose and skips those steps.
            self._check_scale(step, scale)
        elif grad_norm is not None and not math.isfinite(grad_norm):
            self._report(BadNumber("gradient norm", step, str(grad_norm)))

    def _check_scale(self, step: int, scale: float) -> None:
        previous, self._scale = self._scale, scale
        if scale < previous:
            if self._falling_since is None:
                self._falling_since = step
        elif scale > 0:
            self._falling_since = None
        if scale < COLLAPSED_SCALE and self._falling_since is not None:
            self._report(BadNumber("loss scale", self._falling_since, f"{scale:g}"))

    def _report(self, number: BadNumber) -> None:
        if self._throttle.allows(number.quantity):
            channel.send(number)


def _scalar(value: Any) -> Any:
    """Reduces a value to one number, which is finite only if every element is."""
    if value is None:
        return None
    if not hasattr(value, "detach"):
        return float(abs(value).max()) if getattr(value, "ndim", 0) else float(value)
    tensor = readback.local(value)
    if tensor.dim() == 0:
        return tensor
    return tensor.abs().max() if tensor.numel() else None


_watch = NumericsWatch()


def watch_numerics(loss: Any, grad_norm: Any = None, scaler: Any = None, *, step: int | None = None) -> None:
    """Warns of a non-finite loss or gradient norm, or a collapsing loss scale. It never waits for the device.

    Call it once per step with the unscaled loss. Warnings number the steps by counting calls from 1, unless you pass
    `step`.
    """
    if channel.hook_is_on():
        _watch.observe(loss, grad_norm, scaler, step)
