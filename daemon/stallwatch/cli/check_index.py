"""`stallwatch check-index` scans an index array for values that have overflowed their integer type, or soon will."""

from pathlib import Path
from typing import Annotated

import typer


def check_index(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A .npy file of integers, or Megatron's .idx file, of any size.")
    ],
    min_headroom: Annotated[
        float, typer.Option(min=0, max=1, help="The fraction of the integer type's range that must still be unused.")
    ] = 0.25,
) -> None:
    """Check a dataset's index array for integer overflow.

    It finds values that have wrapped around, and values that are close to the largest that their type can hold.

    Exit status: 0 if the array is healthy, 1 if there are findings, 2 if the file cannot be read.
    """
    from stallwatch.checks.index import UnreadableIndex, scan_index
    from stallwatch.model.text import printable

    try:
        report = scan_index(file, min_headroom)
    except UnreadableIndex as error:
        typer.echo(printable(f"stallwatch: {file}: {error}"), err=True)
        raise typer.Exit(2) from None
    typer.echo(printable(f"{file}: {report.summary}"))
    for line in report.problems or ("No wrapped values, and enough headroom.",):
        typer.echo(f"  {line}")
    if report.problems:
        raise typer.Exit(1)
