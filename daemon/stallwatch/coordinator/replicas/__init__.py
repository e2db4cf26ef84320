"""Finds replicas that no longer train the same model."""
