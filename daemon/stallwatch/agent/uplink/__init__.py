"""The agent's connection to a coordinator on another machine."""
