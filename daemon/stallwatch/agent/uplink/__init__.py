"""The agent's reports to its coordinator, and its connection to a coordinator in another process."""
