"""The coordinator's pages, JSON API and metrics."""
