"""The jobs that the agents report, and their ranks."""
