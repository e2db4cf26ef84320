"""Diagnoses a job from evidence that was saved."""
