"""Checks the shape, dtype and values of training batches."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stallwatch.checks import channel
from stallwatch.hook import readback
from stallwatch.model.checks import Breach

Problem = tuple[str, str]  # the rule that is broken, and what was found
_PADDING = (-1, -100)  # negative values that are commonly used as padding


@dataclass(frozen=True, kw_only=True)
class Expect:
    """The rules for one field of a batch. The field is a tensor, an array, a number or a list of samples."""

    shape: Sequence[int | None] | None = None  # None stands for any size
    dtype: Any = None  # of torch or numpy, or a name such as "int64"
    length: int | None = None  # of the last dimension, or of each sample in a list
    divisible_by: int | Sequence[int | None] | None = None  # the first dimension, or each dimension in turn
    min: float | None = None
    max: float | None = None
    finite: bool = False

    def __post_init__(self) -> None:
        if self.shape is not None and any(size is not None and operator.index(size) < 0 for size in self.shape):
            raise ValueError(f"shape takes sizes, or None for any size, not {self.shape}")
        if any(divisor is not None and operator.index(divisor) < 1 for divisor in _divisors(self)):
            raise ValueError(f"divisible_by must be 1 or more, not {self.divisible_by}")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min {self.min} is above max {self.max}")


class BatchContract:
    """A set of rules for batches, which gives a warning when a batch breaks one.

    `fields` is one Expect for the whole batch, or a dict of them by the batch's key, position or attribute name.
    """

    def __init__(self, name: str, fields: Expect | Mapping[Any, Expect], *, every: int = 1) -> None:
        self.name = channel.checked_name(name)
        self._fields: dict[Any, Expect] = dict(fields) if isinstance(fields, Mapping) else {None: fields}
        if not all(isinstance(expect, Expect) for expect in self._fields.values()):
            raise TypeError("fields must be a stallwatch.Expect, or a dict of them")
        if operator.index(every) < 1:
            raise ValueError(f"every must be 1 or more, not {every}")
        self._every = every
        self._on = channel.hook_is_on()
        self._batches = 0
        self._throttle = channel.Throttle()

    def check(self, batch: Any) -> None:
        """Check the first batch, then one in `every`. Never raises, and never waits for the device."""
        # Return before counting: under torch.compile, a changing counter would cause a recompile on every batch.
        if not self._on or readback.is_tracing():
            return
        self._batches += 1
        if (self._batches - 1) % self._every:
            return
        for key, expect in self._fields.items():
            try:
                self._check_field(batch, key, expect)
            except Exception as error:
                self._report(key, self._batches, ("error", f"cannot be checked: {error!r:.200}"))

    def _check_field(self, batch: Any, key: Any, expect: Expect) -> None:
        value = _field(batch, key)
        if value is None:
            self._report(key, self._batches, ("missing", "is missing"))
            return
        parts = _parts(value)
        for problem in _layout_problems(value, parts, expect):
            self._report(key, self._batches, problem)
        if expect.finite or expect.min is not None or expect.max is not None:
            extremes = [extreme for part in parts for extreme in _extremes(part)]
            readback.read(extremes, partial(self._check_values, key, self._batches))

    def _check_values(self, key: Any, number: int, extremes: list[Any]) -> None:
        for problem in _value_problems(extremes, self._fields[key]):
            self._report(key, number, problem)

    def _report(self, key: Any, number: int, problem: Problem) -> None:
        rule, found = problem
        subject = f"{self.name}/{key}/{rule}"
        if self._throttle.allows(subject):
            field = "it" if key is None else f"field {key!r}"
            channel.send(Breach(subject, f"Batch {number:,} of {self.name!r} breaks its contract: {field} {found}"))


def _field(batch: Any, key: Any) -> Any:
    if key is None:
        return batch
    if isinstance(batch, Mapping):
        return batch[key] if key in batch else None  # noqa: SIM401 - not every mapping's get() sees all its keys
    if isinstance(key, str):
        return getattr(batch, key, None)
    return batch[key] if -len(batch) <= key < len(batch) else None


def _parts(value: Any) -> Sequence[Any]:
    """Splits a list or a nested tensor into its samples, which may differ in length. Any other value is one part."""
    if getattr(value, "is_nested", False):
        return list(value.unbind())
    is_list_of_samples = isinstance(value, list | tuple) and value and _shape(value[0])
    return list(value) if is_list_of_samples else [value]


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _divisors(expect: Expect) -> Sequence[int | None]:
    return expect.divisible_by if isinstance(expect.divisible_by, Sequence) else (expect.divisible_by,)


def _layout_problems(value: Any, parts: Sequence[Any], expect: Expect) -> Iterator[Problem]:
    whole = len(parts) == 1 and parts[0] is value
    for index, part in enumerate(parts):
        shape = _shape(part) if whole else (len(parts), *_shape(part))
        where = "" if whole else f" in sample {index}"
        if expect.length is not None and shape[-1:] != (expect.length,):
            found = f"length {shape[-1]:,}" if shape else "no length"
            yield "length", f"has {found}{where}, not {expect.length:,}"
        if expect.shape is not None and not _fits(shape, expect.shape):
            yield "shape", f"has shape {list(shape)}{where}, not {list(expect.shape)}"
        for dimension, divisor in enumerate(_divisors(expect)):
            if divisor and (dimension >= len(shape) or shape[dimension] % divisor):
                yield (
                    "divisible_by",
                    f"has shape {list(shape)}, and dimension {dimension} must be a multiple of {divisor}",
                )
        if expect.dtype is not None:
            dtype = _dtype_name(getattr(part, "dtype", type(part)))
            if dtype != _dtype_name(expect.dtype):
                yield "dtype", f"has dtype {dtype}{where}, not {_dtype_name(expect.dtype)}"


def _fits(shape: tuple[int, ...], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in zip(shape, wanted, strict=True))


def _extremes(part: Any) -> Sequence[Any]:
    """The smallest and the largest value. If any value is NaN, they are NaN too."""
    if hasattr(part, "detach"):
        return _tensor_extremes(readback.local(part))
    if hasattr(part, "dtype"):
        return (part.min(), part.max()) if part.size else ()
    if not isinstance(part, list | tuple):
        return (part,)
    if part and _shape(part[0]):
        return [extreme for item in part for extreme in _extremes(item)]
    if any(map(math.isnan, part)):
        return (math.nan,)
    return (min(part), max(part)) if part else ()


def _tensor_extremes(tensor: Any) -> Sequence[Any]:
    import torch

    if not tensor.numel():
        return ()
    # torch has no reductions for its wider unsigned types, nor for 8-bit floats.
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
        tensor = tensor.long()
    elif tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    return tuple(torch.aminmax(tensor))


def _value_problems(extremes: list[Any], expect: Expect) -> Iterator[Problem]:
    for value in extremes:
        if math.isnan(value) or (expect.finite and math.isinf(value)):
            yield "finite", f"contains {value}"
            return
    if not extremes:
        return
    least, greatest = min(extremes), max(extremes)
    if expect.min is not None and least < expect.min:
        hint = ""
        if isinstance(least, int) and least < 0:
            hint = ". A negative index is likely an integer wrap-around"
            hint += (
                ", unless this is padding"
                if least in _PADDING
                else ": look for an int32 or int16 array in the data pipeline"
            )
        yield "min", f"contains {least:,}, below the minimum of {expect.min:,}{hint}"
    if expect.max is not None and greatest > expect.max:
        yield "max", f"contains {greatest:,}, above the maximum of {expect.max:,}"
