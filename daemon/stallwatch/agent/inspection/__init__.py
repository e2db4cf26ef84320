"""Reads stacks and Flight Recorder entries from a rank."""
