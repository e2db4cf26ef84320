"""Gets messages into the logs of the jobs on this node, and verdicts into their launchers' summaries."""
