"""The base of the objects that keep one of a job's files open in the agent."""

import os


class HeldDescriptor:
    """Owns one descriptor, or none while that is -1. It is closed once, at the latest when the object is collected."""

    _descriptor = -1

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __del__(self) -> None:
        self.close()
