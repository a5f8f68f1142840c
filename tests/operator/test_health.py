from types import SimpleNamespace

import aiohttp
import pytest

from fedkeel_operator.controller import resync
from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.health import LivenessProbe
from fedkeel_operator.controller.server import start_server
from tests.faults.rig import free_port, until


@pytest.mark.parametrize(("namespaces", "code"), [(["gone", "here"], 200), (["gone"], 503)])
async def test_the_probe_fails_only_when_no_namespace_can_be_listed(monkeypatch, namespaces, code):
    clock, asked, woken = [0], [], set()

    async def find(kind, namespace):
        asked.append(namespace)
        if namespace == "gone":
            raise Refused(403, "forbidden")
        return [{"metadata": {"namespace": namespace, "name": "unseen", "generation": 1}}]

    async def refuse(kind, namespace):
        raise Refused(403, "an operator that may not list Consortia is still healthy")

    monkeypatch.setattr(resync, "_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(resync, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    api = SimpleNamespace(find=find, find_if_served=refuse)
    loop = resync.ResyncLoop(api, namespaces, lambda _, name: woken.add(name), print)
    url = f"http://127.0.0.1:{free_port()}/healthz"
    server = await start_server(url, LivenessProbe(loop))
    clock[0] = 61
    before = len(asked)
    await until(lambda: len(asked) > before + 2)
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        assert (response.status, woken) == (code, {"unseen"} if code == 200 else set())
    loop.close()
    await server.cleanup()
