"""Writes the file from which torchrun takes the "Root Cause" that it prints at the end of a failed job's log.

torchrun names one file for each rank, and reads it when that rank has failed. The earliest one is the root cause.
The path comes from the job and the agent may be root, so only a folder that the job's user owns is written to.
"""

import contextlib
import json
import os
import secrets
from pathlib import PurePosixPath

from stallwatch.agent.kernel.held import HeldDescriptor

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC
_NAME = "error.json"


class ErrorFile(HeldDescriptor):
    """One rank's error file, reached through a descriptor of its folder. Its methods may block, and raise OSError."""

    def __init__(self, pid: int, uid: int, path: str) -> None:
        """Opens the folder while the rank runs, as the path means something only among the rank's own mounts."""
        self._uid = uid
        *folders, name = PurePosixPath("/", path).parts[1:] or ("",)
        if name != _NAME or ".." in folders or "\0" in path:
            raise OSError(f"{path!r} is not the name of an error file")
        self._descriptor = os.open(f"/proc/{pid}/root", _FOLDER)
        for part in folders:
            parent, self._descriptor = self._descriptor, os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=self._descriptor)
            os.close(parent)
        if os.fstat(self._descriptor).st_uid != uid:
            raise PermissionError(f"the folder of {path!r} does not belong to the job's user")

    def write(self, message: str, unix_time: float) -> None:
        """Raises FileExistsError if the job has written its own."""
        details = {"py_callstack": message, "timestamp": str(int(unix_time))}
        folder, draft = self._descriptor, f".stallwatch-{secrets.token_hex(4)}"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o644, dir_fd=folder)
        try:
            with open(descriptor, "w") as file:
                os.fchmod(descriptor, 0o644)
                with contextlib.suppress(PermissionError):  # so that the job can still put its own error there
                    os.fchown(descriptor, self._uid, -1)
                json.dump({"message": {"message": message, "extraInfo": details}}, file)
            # A link never replaces a file, and torchrun never sees half of one, which would crash it.
            os.link(draft, _NAME, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
        finally:
            os.unlink(draft, dir_fd=folder)
