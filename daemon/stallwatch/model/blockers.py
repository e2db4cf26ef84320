"""What a rank waits for outside torch.distributed, as the kernel or the interpreter shows it."""

from dataclasses import dataclass

from stallwatch.model.frames import Frame
from stallwatch.model.vocabulary import Word

RHYTHM_FACTOR = 3  # a wait of up to this many times the longest earlier one at the same place is normal


class BlockerKind(Word):
    """The kind of thing that a training thread is waiting for."""

    UNKNOWN = "unknown"
    SOCKET = "socket"
    FILE = "file"
    FILE_LOCK = "file_lock"
    LOCK = "lock"  # between the threads of one process
    PIPE = "pipe"
    STDIN = "stdin"
    CHILD = "child"
    QUEUE = "queue"
    THREAD = "thread"  # for it to end, to set an event or to give a result
    STORE = "store"
    SLEEP = "sleep"
    DEBUGGER = "debugger"


@dataclass(frozen=True, slots=True)
class Blocker:
    """The thing that a training thread is waiting for. Whatever is not known is empty or zero."""

    kind: BlockerKind
    name: str = ""  # a socket's peer, a file's path, a child's command, a thread's name or a store's key
    holder: str = ""  # the process or thread that holds a lock
    holder_place: Frame | None = None  # the line that this thread is on
    mount: str = ""  # of a file, such as '/data (nfs4, server:/export)'
    is_shared: bool = False  # the file is on a network file system, so other nodes see the same one
    quiet_s: float = 0.0  # since data last arrived on a socket
    is_connecting: bool = False
    child_waits_for: str = ""  # a peer or a path


@dataclass(frozen=True, slots=True)
class Activity:
    """What the interpreter shows of a training thread that is not calling collectives."""

    thread: int = 0  # its id in the kernel, in the rank's own pid namespace
    site: int = 0  # a checksum of the place in the code, which is the same on every rank
    in_native_call: bool = False  # it stays in one call to native code, which does not look like a wait for the GPU
    fetch_is_overdue: bool = False  # its DataLoader is taking far longer than for any earlier batch
    log_descriptors: tuple[int, ...] = ()  # those to which the logging module writes
    own_work: int = 0  # the part of the heartbeat's helper_work that is this thread's own, for older agents
    small_transfers: int = 0  # the part of it that is only a few bytes of a helper thread, which may be a log
