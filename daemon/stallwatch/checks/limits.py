"""Checks that a limit on micro-batches is a whole number of global batches."""

import operator

from stallwatch.checks import channel
from stallwatch.model.checks import Breach

_throttle = channel.Throttle()


def check_batch_limit(limit: int, micro_batches: int, *, name: str = "batch limit") -> int:
    """Returns the nearest limit that is a whole number of global batches, and warns if `limit` is not.

    `limit` counts micro-batches, and `micro_batches` of them make one global batch. If two limits are equally near, it
    returns the lower one, because there is certainly enough data for it.
    """
    channel.checked_name(name)
    limit, micro_batches = operator.index(limit), operator.index(micro_batches)
    if limit < 0 or micro_batches < 1:
        raise ValueError(f"limit must be 0 or more and micro_batches 1 or more, not {limit} and {micro_batches}")
    left_over = limit % micro_batches
    if not left_over:
        return limit
    lower = limit - left_over
    nearest = lower if lower and 2 * left_over <= micro_batches else lower + micro_batches
    if channel.hook_is_on() and _throttle.allows(name):
        message = (
            f"The {name} of {limit:,} is not a multiple of the {micro_batches:,} micro-batches in a global batch, so "
            f"the data will run out in the middle of one. The nearest multiple is {nearest:,}"
        )
        channel.send(Breach(name, message))
    return nearest
