"""The error that the ways of inspecting a rank share."""


class Unavailable(Exception):
    """A stack or a dump cannot be read this way. The message says why, and is shown as a gap in the evidence."""
