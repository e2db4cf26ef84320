"""What the kernel knows about a rank: its system call, its open files and sockets, its locks and its memory.

Everything here may block, so it runs on worker threads. What the agent has no right to read is simply not known.
"""
