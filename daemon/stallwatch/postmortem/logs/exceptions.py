"""Recognises the last line of a traceback, and tells a rank's own exception from one that another rank caused."""

import re

from stallwatch.model.job_log import EventKind as Kind

NATIVE = "a C++ exception"

_EXCEPTION = re.compile(r"\s{0,12}(?:\| )?((?:[\w<>]{1,60}\.){0,10}[A-Z_]\w{0,80})(?:: ?(.*))?")
_AFTER_UNKNOWN_PREFIX = re.compile(r"(?<![\w.])((?:\w{1,60}\.){0,10}[A-Z]\w{0,80}(?:Error|Exception)): (.*)")
_USUAL_NAME = re.compile(r"(?:Error|Exception|Interrupt|Exit|Iteration|Timeout)$|\.[A-Z][a-z]")
_NATIVE = re.compile(r"(?:what\(\): {1,2}|terminated with exception: )(?!.*terminated with exception)(.*)")
_CUDA = re.compile(r"(?:CUDA|HIP) (?:error: |out of memory).*")

# A launcher's report that a rank has failed says nothing new.
_OF_LAUNCHER = {"ChildFailedError", "ProcessRaisedException", "CalledProcessError", "SignalException"}
_ENDED = re.compile(r"killed by signal: (?:Terminated|Aborted|Hangup|Interrupt)")
_OF_BACKEND = re.compile(r"Dist(?:Backend|Network|Store)Error|Rendezvous\w{0,30}Error|NCCL\w{0,20}")
_BACKEND_TEXT = re.compile(
    r"gloo/transport|Gloo connectFullMesh|NCCL [Ee]rror|NCCL operation|retrieving ncclUniqueId|monitoredBarrier|"
    r"store based barrier|^(?:Socket Timeout|Connection reset by peer|Broken pipe)|client socket has (?:timed|failed)"
)
_OWN_TEXT = re.compile(
    r"unhandled cuda error|invalid (?:usage|argument)|CUDA (?:error|out of)|[Aa]ddress already in use"
)
_TIMEOUT_TEXT = re.compile(r"(?i)timed? ?out")


def exception_in(body: str, may_have_any_name: bool) -> tuple[str, str] | None:
    """The type and the message, if the line looks like the end of a traceback."""
    found = _EXCEPTION.fullmatch(body)
    if not (found and (_USUAL_NAME.search(found[1]) or (may_have_any_name and found[1] != found[1].upper()))):
        found = None if body.startswith("    ") else _AFTER_UNKNOWN_PREFIX.search(body)
    return (found[1].rpartition(".")[2], found[2] or "") if found else None


def native_exception_in(text: str) -> tuple[str, str] | None:
    """The same for an exception that ends the process from C++, as on the watchdog's thread."""
    found = _NATIVE.search(text)
    if not found:
        return None
    cuda = _CUDA.search(found[1])
    return NATIVE, cuda[0] if cuda else found[1]


def kind_of(error: str, message: str) -> Kind | None:
    """What an exception says about its rank."""
    if error in _OF_LAUNCHER:
        return None
    if error == "KeyboardInterrupt":
        return Kind.TOLD_TO_END
    if _ENDED.search(message):
        return Kind.CLOSED
    if (_OF_BACKEND.fullmatch(error) or _BACKEND_TEXT.search(message)) and not _OWN_TEXT.search(message):
        return Kind.TIMEOUT if _TIMEOUT_TEXT.search(f"{error} {message}") else Kind.PEER_ERROR
    return Kind.EXCEPTION
