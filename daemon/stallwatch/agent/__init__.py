"""The agent: the process on each node that watches the node's ranks and reports to a coordinator.

It runs outside the ranks, so it can still see a rank whose interpreter is frozen. Start reading at `core.py`.
"""
