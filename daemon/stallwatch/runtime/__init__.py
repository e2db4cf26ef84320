"""What a long-running process needs to keep going: supervised tasks, threads for blocking work, and a clock."""
