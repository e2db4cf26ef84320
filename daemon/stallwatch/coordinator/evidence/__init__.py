"""Collects evidence and dumps from the nodes of a job."""
