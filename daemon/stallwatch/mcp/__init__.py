"""A Model Context Protocol (MCP) server, with read-only tools that let a coding agent study an incident.

Only `server` imports the MCP SDK, because that is an optional dependency.
"""
