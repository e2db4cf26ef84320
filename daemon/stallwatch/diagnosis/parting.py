"""Compares the stacks of two calls beyond the user's own frames: inside a framework, or on different threads."""

from stallwatch.model.frames import Frame, Stack, is_of_python_thread, is_standard_file, is_user_file
from stallwatch.model.text import sentence

_MAX_CALLS = 4
_WRAPPERS = ("wrap", "decorate", "inner", "<", "__call__", "_call_impl")


def framework_note(ours: Stack, theirs: Stack, us: str, them: str) -> str:
    """Says where the stacks part, if that is inside a package. The user's line is then the same on both sides."""
    mine, other = ours[::-1], theirs[::-1]
    depth = next((index for index, pair in enumerate(zip(mine, other, strict=False)) if pair[0] != pair[1]), None)
    if not depth:
        return ""
    is_same_function = (mine[depth].file, mine[depth].function) == (other[depth].file, other[depth].function)
    fork = depth if is_same_function else depth - 1
    if not _is_in_package(mine[fork]) or "/torch/distributed/" in mine[fork].file:
        return ""
    where = f"{mine[fork].function} ({mine[fork].file.rpartition('-packages/')[2]})"
    return (
        f"The stacks part in {where}. {sentence(us)} went from line {mine[fork].line} into {_path(mine[fork + 1 :])}, "
        f"and {them} from line {other[fork].line} into {_path(other[fork + 1 :])}."
    )


def second_thread(ours: Stack, theirs: Stack) -> Stack | None:
    """The one of two stacks that is on a helper thread, if they are on threads with different tasks."""
    threaded = [stack for stack in (ours, theirs) if is_of_python_thread(stack)]
    if not (threaded and _task(ours) and _task(theirs)) or _task(ours) == _task(theirs):
        return None
    is_real = all(
        stack in threaded or stack[-1].function in ("<module>", "_run_module_as_main") for stack in (ours, theirs)
    )
    return threaded[0] if is_real else None


def task_name(stack: Stack) -> str:
    """The function that a thread was started to run."""
    return (_task(stack) or ("", "?"))[1]


def _task(stack: Stack) -> tuple[str, str] | None:
    return next(((x.file, x.function) for x in reversed(stack) if not is_standard_file(x.file)), None)


def _is_in_package(frame: Frame) -> bool:
    return not (is_user_file(frame.file) or is_standard_file(frame.file))


def _path(callees: Stack) -> str:
    names = (x.function for x in callees if not is_standard_file(x.file))
    telling = dict.fromkeys(name for name in names if not any(part in name for part in _WRAPPERS))
    return " > ".join(list(telling)[:_MAX_CALLS]) or "a native call"
