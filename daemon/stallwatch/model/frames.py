"""Stack frames, and which of them are the user's own code."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, takewhile

_OURS = re.compile(r"/stallwatch/(hook|checks)/")
_STANDARD = re.compile(r"^<(?!string>)|/lib(64)?/python3\.\d+t?/(?!site-packages|dist-packages)")
# Inductor names its modules by a hash, wherever TORCHINDUCTOR_CACHE_DIR puts them.
GENERATED = re.compile(r"/torchinductor_[^/]*/|/([a-z2-7]{2})/c\1[a-z2-7]{49}\.py$")
_INSTALLED = re.compile(
    rf"/(?:site|dist)-packages/|{GENERATED.pattern}|^<string>$"
    # Torch may also come from a source tree, a zip or PYTHONPATH.
    r"|/pytorch/torch/|(^|/)torch/(_\w+[/.]|(amp|autograd|cuda|distributed|fx|multiprocessing|nn|optim|utils)/)"
)
_TORCH_LIBRARY = re.compile(r"/torch/distributed/(checkpoint|fsdp|optim|pipelining|tensor)/")


@dataclass(frozen=True, slots=True)
class Frame:
    """One frame of a Python stack."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line} in {self.function}"


Stack = tuple[Frame, ...]
"""Innermost frame first."""


@lru_cache(maxsize=4096)
def is_user_file(file: str) -> bool:
    """Whether a file is the job's own code: not the standard library, an installed package or stallwatch."""
    return not (_STANDARD.search(file) or _INSTALLED.search(file) or _OURS.search(file))


@lru_cache(maxsize=4096)
def is_standard_file(file: str) -> bool:
    """Whether it belongs to Python's standard library."""
    return bool(_STANDARD.search(file))


def is_of_python_thread(stack: Stack) -> bool:
    """Whether the stack is that of a threading.Thread: not the main thread, and not one of autograd's."""
    return bool(stack) and stack[-1].function == "_bootstrap" and stack[-1].file.endswith("threading.py")


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame that is neither the standard library nor an installed package."""
    return next((frame for frame in stack if is_user_file(frame.file)), None)


def library_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the package that the user's code has called.

    Torch counts only if no other package is on the stack, and then only its higher layers, such as FSDP.
    """
    inner = takewhile(lambda frame: not is_user_file(frame.file), stack)
    called = [frame for frame in inner if not _OURS.search(frame.file)]
    in_package = (frame for frame in called if "-packages/" in frame.file and "-packages/torch/" not in frame.file)
    return next(chain(in_package, (frame for frame in called if _TORCH_LIBRARY.search(frame.file))), None)
