"""Lists every route of a coordinator."""

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.dump_fetcher import DumpFetcher
from stallwatch.coordinator.web import api
from stallwatch.coordinator.web.incident_pages import IncidentPages
from stallwatch.coordinator.web.job_page import JobPage
from stallwatch.coordinator.web.pages import Pages
from stallwatch.coordinator.web.rendering import refresh_script
from stallwatch.runtime.worker import Worker


def site_routes(coordinator: Coordinator, fetcher: DumpFetcher, disk: Worker) -> list[web.RouteDef]:
    pages = [*Pages(coordinator).routes(), *JobPage(coordinator).routes(), *IncidentPages(coordinator, disk).routes()]
    with_slash = [web.get(f"{page.path}/", _drop_slash) for page in pages if page.path != "/"]
    return [*api.routes(coordinator, fetcher, disk), *pages, *with_slash, web.get("/refresh.js", refresh_script)]


async def _drop_slash(request: web.Request) -> web.Response:
    """The new address is relative, so it keeps a proxy's prefix."""
    url = request.rel_url
    query = f"?{url.raw_query_string}" if url.raw_query_string else ""
    return web.Response(status=302, headers={"Location": f"../{url.raw_parts[-2]}{query}"})
