"""`stallwatch stack` prints where the ranks of a running job are now."""

import json
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import quote

import typer

from stallwatch.cli.api import JobName, call_job, reading_answer
from stallwatch.cli.options import Config, Http, Json
from stallwatch.model.frames import Frame, is_user_file, user_frame
from stallwatch.model.incident import Document
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import printable


def stack(
    job: JobName,
    rank: Annotated[
        list[str] | None, typer.Option(metavar="RANKS", help="Only these ranks, such as 3 or 0,8-15 (default: all).")
    ] = None,
    as_json: Json = False,
    http: Http = None,
    config: Config = None,
) -> None:
    """Print the Python stacks of a running job, without harming it.

    Ranks that have the same stack are shown together, and the rarest stack comes last. An arrow marks your own code.
    """
    ranks = quote(",".join(rank or ()), safe="", errors="surrogateescape")
    for answer in call_job(job, f"stack?ranks={ranks}", http=http, config=config):
        with reading_answer():
            text = json.dumps(answer, indent=1) if as_json else "\n".join(map(printable, _lines(answer)))
        print(text)


def _lines(answer: Document) -> Iterator[str]:
    yield f"job {answer['job']} ({answer['job_id']}), most recent call last"
    for thread in answer["threads"]:
        yield ""
        yield f"another thread ({', '.join(thread['names'])}) of {name_ranks(thread['ranks'])}"
        yield from _frame_lines(_frames(thread))
    for shared in answer["stacks"]:
        frames, heading = _frames(shared), name_ranks(shared["ranks"])
        if frames:
            heading += f" {'at' if shared['current'] else 'last seen at'} {user_frame(frames) or frames[0]}"
        yield ""
        yield heading + (f" ({shared['note']})" if shared["note"] else "")
        yield from _frame_lines(frames)


def _frames(part: Document) -> tuple[Frame, ...]:
    return tuple(Frame(frame["file"], frame["line"], frame["function"]) for frame in part["frames"])


def _frame_lines(frames: tuple[Frame, ...]) -> Iterator[str]:
    for frame in reversed(frames):
        yield f"  {'>' if is_user_file(frame.file) else ' '} {frame.file}:{frame.line} in {frame.function}"
