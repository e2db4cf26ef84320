"""Turns a template into a page. All links are relative, so the pages work behind a proxy's prefix."""

import time
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib import resources
from typing import Any
from urllib.parse import quote, urlencode

from aiohttp import web
from jinja2 import Environment, PackageLoader

from stallwatch.incidents.filters import Filter
from stallwatch.incidents.state import STATE_TEXTS
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, duration, listed, printable, step_time
from stallwatch.report import accounts
from stallwatch.report.html.words import with_code
from stallwatch.wire.callers import CALLER

ROWS = 200
_KEPT_IN_LINKS = (*Filter._fields, "by", "order")


def render(request: web.Request, name: str, rows: Sequence[Any] = (), status: int = 200, **values: Any) -> web.Response:
    """`rows` is the page's long list, of which one page is shown."""
    pages, asked = max(1, -(-len(rows) // ROWS)), request.query.get("page", "")[:9]
    page = min(max(int(asked), 1), pages) if asked.isdecimal() else 1
    text = render_part(
        request,
        name,
        rows=rows[(page - 1) * ROWS : page * ROWS],
        caller=CALLER.get(),
        page=page,
        pages=pages,
        is_live=request.query.get("live") != "0",
        asked={key: request.query[key] for key in _KEPT_IN_LINKS if request.query.get(key)},
        **values,
    )
    return web.Response(text=text, status=status, content_type="text/html")


def render_part(request: web.Request, name: str, **values: Any) -> str:
    root = "../" * (request.rel_url.raw_path.count("/") - 1) or "./"
    return _environment().get_template(f"{name}.html.j2").render(root=root, **values)


async def refresh_script(request: web.Request) -> web.Response:
    return web.Response(text=_script(), content_type="text/javascript")


@cache
def _script() -> str:
    return (resources.files("stallwatch.coordinator.web") / "templates/refresh.js").read_text()


def _as_text(value: object) -> object:
    return "" if value is None else value if hasattr(value, "__html__") else printable(str(value))


def _clock(value: datetime | float | str) -> str:
    """Such as '2026-12-25 05:12:32', in UTC."""
    if isinstance(value, str):
        return value[:19].replace("T", " ")
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(value.timestamp() if isinstance(value, datetime) else value))


def _query(*given: dict[str, object], **more: object) -> str:
    """A URL's query, with its question mark. Later values replace earlier ones, and empty ones are left out."""
    values = {key: value for each in (*given, more) for key, value in each.items()}
    return "?" + urlencode({key: x for key, x in values.items() if x not in (None, "")}, errors="backslashreplace")


def _segment(text: str) -> str:
    return quote(text, safe="", errors="backslashreplace")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("stallwatch.coordinator.web"),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        bug_text=accounts.bug_text,
        clock=_clock,
        counted=counted,
        duration=duration,
        estimate_text=accounts.estimate_text,
        listed=listed,
        lost_text=accounts.lost_text,
        name_ranks=name_ranks,
        number="{:,}".format,
        owner_text=accounts.owner_text,
        segment=_segment,
        state_text=STATE_TEXTS.get,
        step_time=step_time,
        with_code=with_code,
    )
    environment.globals.update(query=_query)
    return environment
