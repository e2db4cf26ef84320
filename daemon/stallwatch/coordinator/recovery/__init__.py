"""What is done about an incident, and which nodes may be at fault."""
