"""What the agent knows about each rank on its node."""
