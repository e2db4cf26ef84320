"""The health checks that training code calls: probes, numerics and data contracts.

They do nothing if the hook is off.
"""

from stallwatch.checks.batches import BatchContract, Expect
from stallwatch.checks.limits import check_batch_limit
from stallwatch.checks.numerics import watch_numerics
from stallwatch.checks.output import json_safe
from stallwatch.checks.probe import Probe
from stallwatch.hook.loaders import count_skipped

__all__ = ["BatchContract", "Expect", "Probe", "check_batch_limit", "count_skipped", "json_safe", "watch_numerics"]
