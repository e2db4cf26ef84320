"""Checks that compare the ranks of a moving job, and give warnings."""
