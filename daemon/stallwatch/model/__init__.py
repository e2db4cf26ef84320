"""The immutable values that all parts of stallwatch share. It imports no other part.

Classes that are sent between processes are matched to the proto's messages by their names and their fields' names.
"""
