"""Reads the logs of a failed job: scan.py finds lines, reader.py makes events, evidence.py makes evidence."""
