"""Makes a stallwatch process print its HTTP routes, and show the labels of metrics that have no series yet.

Python imports this when its folder is on the path. It patches only libraries, so it fits any version of stallwatch.
"""

import sys


def instrument():
    from aiohttp import web
    from prometheus_client import CollectorRegistry

    setup, collect = web.AppRunner.setup, CollectorRegistry.collect

    async def setup_and_print(runner):
        for route in runner.app.router.routes():
            print("route", route.method, route.resource.canonical, flush=True)
        await setup(runner)

    def collect_with_labels(registry):
        for family in collect(registry):
            if not family.samples and family.type in ("gauge", "counter") and getattr(family, "_labelnames", ()):
                family.add_metric([""] * len(family._labelnames), 0)
            yield family

    web.AppRunner.setup, CollectorRegistry.collect = setup_and_print, collect_with_labels


if sys.orig_argv[1:3] == ["-m", "stallwatch"]:
    instrument()
