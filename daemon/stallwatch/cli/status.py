"""`stallwatch status` shows the running jobs and the state of each rank."""

import contextlib
import json
import sys
import time
from typing import Annotated

import typer

from stallwatch.cli.api import asking, reading_answer
from stallwatch.cli.options import Config, Http, Json, settings_from
from stallwatch.model.frames import Frame
from stallwatch.model.incident import Document, parse_timestamp
from stallwatch.model.text import duration, printable, step_time

MAX_RANKS = 32
WATCH_EVERY_S = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_ORDINARY_STATES = ("running", "waiting")
_NO_JOBS = "No jobs are being watched. A job of yours shows here once it runs with STALLWATCH=1 or `stallwatch run`."


def status(
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    http: Http = None,
    config: Config = None,
) -> None:
    """Show the running jobs, their warnings and their ranks.

    COLLECTIVES is how many collectives, such as all_reduce, the rank has called.

    BEHIND is how many collectives it is behind the furthest rank of one of its process groups.

    NO PROGRESS is how long it has not moved.

    LINE is where it is in your own code.
    """
    from stallwatch.service.client import list_jobs

    settings = settings_from(config, http=http)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            with asking():
                jobs = list_jobs(settings, with_ranks=True)
            if as_json:
                print(json.dumps({"jobs": jobs}, indent=None if watch else 1), flush=True)
            else:
                with reading_answer():
                    text = "\n\n".join(map(_job_text, jobs)) or _NO_JOBS
                print((_CLEAR_SCREEN if watch and sys.stdout.isatty() else "") + text, flush=True)
            if not watch:
                return
            time.sleep(WATCH_EVERY_S)


def _job_text(job: Document) -> str:
    from stallwatch.report.terminal import table

    # An older server sends no detail, warnings or places.
    warnings = job.get("warnings", [])
    state = job["state"]
    if detail := job.get("state_detail"):
        state += f" ({detail})"
    facts = [state, f"{job['watched_ranks']} of {job['world_size']} ranks watched"]
    if job["still_s"] >= 1:
        facts.append(f"no progress for {duration(job['still_s'])}")
        if job["timeout_left_s"] is not None:
            facts.append(f"PyTorch times out in {duration(job['timeout_left_s'])}")
    if warnings:
        facts.append(f"with warnings ({', '.join(dict.fromkeys(x['kind'] for x in warnings))})")
    lines = [printable(f"job {job['name']} ({job['id']}): {', '.join(facts)}")]
    if job.get("steps"):
        lines.append(f"  {_steps_text(job['steps'])}")
    if job["incidents"]:
        lines.append(printable(f"  incident {job['incidents'][-1]}: {job['summary'] or 'still open'}"))
    lines += (printable(f"  warning ({x['kind']}) at {x['time']}: {x['message']}") for x in warnings)
    # In a large job, show the ranks in an unusual state, and then those that are furthest behind.
    shown = sorted(job["ranks"], key=lambda x: (x["state"] in _ORDINARY_STATES, -x["lag"]))[:MAX_RANKS]
    rows = [
        [
            str(x["rank"]),
            x["node"],
            str(x["pid"]),
            x["state"],
            f"{x['collectives']:,}",
            str(x["lag"]),
            duration(x["still_s"]),
            _place_text(x.get("place")),
        ]
        for x in sorted(shown, key=lambda x: x["rank"])
    ]
    lines += table([["RANK", "NODE", "PID", "STATE", "COLLECTIVES", "BEHIND", "NO PROGRESS", "LINE"], *rows], "  ")
    if len(job["ranks"]) > MAX_RANKS:
        lines.append(f"  and {len(job['ranks']) - MAX_RANKS:,} more; --json lists every rank")
    return "\n".join(lines)


def _steps_text(steps: Document) -> str:
    if not steps["step_s"]:
        return f"{steps['collectives_per_s']:,.1f} collectives a second"
    source = "" if steps["source"] == "optimizer" else " (by the pattern of its collectives)"
    parts = [f"step {steps['count']:,}{source}", f"{step_time(steps['step_s'])} a step"]
    if steps["usual_step_s"]:
        parts.append(f"usually {step_time(steps['usual_step_s'])}")
    if runs := [each for each in steps["earlier_runs"] if each["same_setup"]] or steps["earlier_runs"]:
        age = duration(max(0.0, time.time() - parse_timestamp(runs[-1]["started_at"]).timestamp()))
        setup = "" if runs[-1]["same_setup"] else ", which had other arguments or another size"
        parts.append(f"{step_time(runs[-1]['step_s'])} in the run of {age} ago{setup}")
    return ", ".join(parts)


def _place_text(place: Document | None) -> str:
    if place is None:
        return ""
    frame = Frame(place["file"], place["line"], place["function"])
    return str(frame) if place["current"] else f"last seen at {frame}"
