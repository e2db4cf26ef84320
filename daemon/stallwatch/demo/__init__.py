"""Holds the training script that `stallwatch demo` runs. It hangs on purpose."""
