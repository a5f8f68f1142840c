"""A real aggregator on loopback, and sites played by hand through the real client."""

import asyncio
import urllib.request
from contextlib import AsyncExitStack, aclosing
from datetime import UTC, datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file

from fedkeel.aggregator.server import Settings, serve
from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.messages import Assignment
from fedkeel.transport.observer import Observer
from fedkeel.transport.site_client import SiteClient
from fedkeel.transport.site_transfers import Outgoing
from tests.builders import federation

NOW = datetime.now(UTC)


class PlayedSite:
    def __init__(self, name, client):
        self.name, self.client = name, client
        self.directives = client.join()
        self._orders = ()

    async def order(self, kind, round, attempt=1):
        wanted = (kind, round, attempt)
        while not (found := [o for o in self._orders if (o.kind, o.round, o.attempt) == wanted]):
            if isinstance(directive := await anext(self.directives), Assignment):
                self._orders = directive.orders
        return found[0]

    def encode(self, order, model):
        return [
            TensorCodec().compress(trained_key(info.name, order.round, self.name), info, model[info.name])
            for info in Layout.of(model, ["mask"])
        ]

    async def send(self, order, model=None, weight=1, **metrics):
        tensors = Outgoing(Parcel.of(self.encode(order, model))) if model else None
        return await self.client.submit(Report(order, Outcome.OK, weight, metrics), tensors)

    async def evaluate(self, round, **metrics):
        return await self.send(await self.order(Kind.EVALUATE, round), **metrics)

    async def train(self, round, model, **options):
        return await self.send(await self.order(Kind.TRAIN, round), model, **options)


class Stage:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.authority = Authority.create(NOW)

    async def start(self, model=None, staging_bytes=2**27, **options):
        """With `model`, site a joins and supplies it."""
        settings = Settings(
            store=self.folder / "store",
            scratch=self.folder,
            export=self.folder,
            listen="127.0.0.1:0",
            metrics_listen=("127.0.0.1", 0),
            staging_bytes=staging_bytes,
            authority=self.authority,
        )
        keys = self.authority.issue_server(["127.0.0.1"], NOW)
        self.server = await self.stack.enter_async_context(
            serve(federation(**options), lambda: keys, settings)
        )
        self.address = f"127.0.0.1:{self.server.port}"
        if model:
            self.a = self.site("a")
            await self.a.send(await self.a.order(Kind.INITIALIZE, 0), model)

    def keys(self, name):
        return self.authority.issue_client(name, NOW)

    def site(self, name, keys=None):
        client = SiteClient(self.address, keys or self.keys(name), name)
        self.stack.push_async_callback(client.close)
        return PlayedSite(name, client)

    def observer(self, name=OBSERVER_NAME):
        return Observer(self.address, lambda: self.keys(name))

    async def status_when(self, condition):
        async with aclosing(self.observer().watch()) as statuses:
            async for status in statuses:
                if condition(status):
                    return status
        raise AssertionError("the status stream ended")

    async def model_after(self, round):
        await self.status_when(lambda status: status.round == round)
        return self.last_model()

    def last_model(self):
        return load_file(self.folder / "last.safetensors")

    async def scrape(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = await asyncio.to_thread(
            lambda: opener.open(f"http://127.0.0.1:{self.server.metrics_port}").read()
        )
        samples = [s for family in text_string_to_metric_families(page.decode()) for s in family.samples]
        return {(s.name, *(v for _, v in sorted(s.labels.items()))): s.value for s in samples}


@pytest.fixture
async def stage(tmp_path):
    async with AsyncExitStack() as stack:
        yield Stage(tmp_path, stack)
