"""Real Chromium, and a coordinator's site behind a TLS proxy with a path prefix.

Set SCREENSHOTS to a folder to keep a picture of each page that `check_layout` sees.
"""

import asyncio
import contextlib
import os
import shutil
import ssl
import threading
from pathlib import Path

import pytest
from aiohttp import ClientError, ClientSession, web
from yarl import URL

from tests.scenarios import harness
from tests.support.certificates import certificate, token

PATIENCE_MS = 120_000
MIN_CONTRAST = 4.5  # WCAG AA
PREFIX = "/tools/stallwatch"
PHONE, DESKTOP = 390, 1280

LOWEST_CONTRAST = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .map((part) => part / 255).map((part) => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  return [...document.querySelectorAll("body *:not(svg *)")].filter((element) => element.textContent.trim())
    .map((element) => {
      const [one, other] = [getComputedStyle(element).color, behind(element)].map(luminance);
      return [(Math.max(one, other) + 0.05) / (Math.min(one, other) + 0.05), element.className];
    }).sort((one, other) => one[0] - other[0])[0];
}"""
SIDEWAYS = """() => [document.documentElement, ...document.querySelectorAll("main, .scroll")]
  .filter((element) => element.scrollWidth > element.clientWidth + 1)
  .map((element) => element.firstElementChild.className || element.tagName)"""


@contextlib.contextmanager
def chromium():
    """It can reach nothing but loopback."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        offline = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=offline, timeout=PATIENCE_MS)


def check_layout(page, name):
    """At both widths and in both schemes, the text is legible, and on a phone nothing needs scrolling sideways."""
    for width, scheme in ((PHONE, "light"), (PHONE, "dark"), (DESKTOP, "dark"), (DESKTOP, "light")):
        page.set_viewport_size({"width": width, "height": 850})
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}-{scheme}.png"), full_page=True)
        # A diagram of waits may be wider than a phone. It scrolls, with a shadow at its edge.
        assert [each for each in page.evaluate(SIDEWAYS) if isinstance(each, str)] == [], (name, width)
        contrast, where = page.evaluate(LOWEST_CONTRAST)
        assert contrast >= MIN_CONTRAST, (name, scheme, where)


@contextlib.contextmanager
def tls_proxy(folder, upstream):
    """Yields the URL under which the server at `upstream()` is served. It rewrites nothing in the answers."""

    async def forward(request):
        url = URL(f"http://{upstream()}{request.raw_path.removeprefix(PREFIX)}", encoded=True)
        try:
            async with ClientSession() as session:
                reply = await session.get(url, headers=request.headers, allow_redirects=False)
                headers = {name: value for name, value in reply.headers.items() if name != "Transfer-Encoding"}
                return web.Response(status=reply.status, body=await reply.read(), headers=headers)
        except ClientError:
            return web.Response(status=502, text="<h1>Bad Gateway</h1>", content_type="text/html")

    context, port = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), harness.free_port()
    context.load_cert_chain(*certificate(folder, "proxy", "127.0.0.1"))
    application, loop = web.Application(), asyncio.new_event_loop()
    application.router.add_get(PREFIX + "/{rest:.*}", forward)
    runner, thread = web.AppRunner(application, shutdown_timeout=1), threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
        site = web.TCPSite(runner, "127.0.0.1", port, ssl_context=context)
        asyncio.run_coroutine_threadsafe(site.start(), loop).result()
        yield f"https://127.0.0.1:{port}{PREFIX}/"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Site:
    """An agent with a token, its proxy, and a browser's page that knows the token."""

    def __init__(self, stack, folder, state, **variables):
        self._stack, self._folder, self.state = stack, folder, state
        secret = token(folder)
        self._env = harness.environment(STALLWATCH_HTTP_TOKEN_FILE=secret, **variables)
        self.socket = stack.enter_context(harness.socket_path())
        credentials = {"username": "anyone", "password": secret.read_text().strip()}
        self.page = stack.enter_context(chromium()).new_page(ignore_https_errors=True, http_credentials=credentials)
        self.page.set_default_timeout(PATIENCE_MS)
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("dialog", lambda dialog: self.errors.append(dialog.message) or dialog.dismiss())
        self.start()
        self.url = stack.enter_context(tls_proxy(folder, lambda: self.agent.http))

    def start(self):
        agent = harness.start_agent(self._folder, self.socket, env=self._env, state=self.state)
        self.agent = self._stack.enter_context(agent)

    def open(self, path=""):
        assert self.page.goto(self.url + path).status == 200, path
        return self.page

    def follow(self, selector):
        """Clicks a link, which must lead to a page under the prefix."""
        with self.page.expect_navigation() as arrived:
            self.page.locator(selector).first.click()
        assert (arrived.value.status, self.page.url.startswith(self.url)) == (200, True), self.page.url


@contextlib.contextmanager
def site_on(folder, state, **variables):
    with contextlib.ExitStack() as stack:
        yield (site := Site(stack, folder, state, **variables))
        assert (site.errors, "Traceback" in site.agent.stderr) == ([], False), site.agent.stderr
