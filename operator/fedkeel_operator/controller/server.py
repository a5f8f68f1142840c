"""The operator's HTTP server, which has the liveness probe and the metrics on one port."""

from urllib.parse import urlsplit

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fedkeel_operator.controller.health import LivenessProbe


async def start_server(probe_url: str, probe: LivenessProbe) -> web.AppRunner:
    """Serve the probe at `probe_url`, and /metrics beside it. The result's `cleanup` stops the server.

    A URL with no host means every address of both families. The host [::] would leave out IPv4.
    """
    url = urlsplit(probe_url)
    application = web.Application()
    application.add_routes([web.get(url.path, probe.answer), web.get("/metrics", _metrics)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, url.hostname, url.port).start()
    return runner


async def _metrics(_: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
