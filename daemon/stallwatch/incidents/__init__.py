"""Incidents as they are stored: the record and the state folder."""
