"""The settings: their schema, and how they are loaded from flags, STALLWATCH_* variables and a YAML file."""
