"""Watches one job, and decides when to inspect it and when to open an incident."""
