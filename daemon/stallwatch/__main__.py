"""Lets `python -m stallwatch` run the command line."""

from stallwatch.cli import main

if __name__ == "__main__":
    main()
