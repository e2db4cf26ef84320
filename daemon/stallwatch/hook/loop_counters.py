"""Reads the training loop's own counters, such as `step`. They show whether a restarted job has got further."""

import re
from collections.abc import Iterable
from itertools import islice
from types import FrameType

from stallwatch.hook.variables import attributes_of, locals_of
from stallwatch.model.evidence import MAX_LOOP_COUNTERS, LoopCounter
from stallwatch.model.frames import is_user_file

_NAME = re.compile(r"(global_|train_|current_|cur_|completed_)?(step|epoch|iteration|iter)(_idx|_num)?|completed_steps")
_MAX_FRAMES = 128


def read(frames: Iterable[FrameType]) -> tuple[LoopCounter, ...]:
    """`frames` has the innermost first. Where a name is in several, the outermost wins, as it has the main loop."""
    found: dict[str, int] = {}
    for frame in islice(frames, _MAX_FRAMES):
        code = frame.f_code
        if is_user_file(code.co_filename) or any(map(_NAME.fullmatch, code.co_varnames)):
            variables = locals_of(frame)
            for name, value in (*attributes_of(variables.get("self")).items(), *variables.items()):
                if type(value) is int and type(name) is str and 0 <= value < 1 << 63 and _NAME.fullmatch(name):
                    found[name] = value
    return tuple(LoopCounter(*each) for each in sorted(found.items())[:MAX_LOOP_COUNTERS])
