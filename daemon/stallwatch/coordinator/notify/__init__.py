"""Tells people about incidents and warnings."""
