"""The Unix socket at which the hooks of this node connect."""
