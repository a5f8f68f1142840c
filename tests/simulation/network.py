"""Stands in for gRPC's channels and server, and passes the real messages between the real handlers.

As over TCP, a call's messages keep their order, and once one is dropped so are the rest in that direction.
Calls overtake one another, each side learns of a break in its own time, and a whole upload may be repeated.
"""

import asyncio
import contextvars
import functools
from datetime import UTC, datetime
from types import SimpleNamespace

import grpc

from fedkeel.pki.authority import Authority
from fedkeel.transport import federation_pb2 as pb
from tests.simulation.clock import Life

Code = grpc.StatusCode


@functools.cache
def _certificate(name):
    return Authority.create(now := datetime.now(UTC)).issue_client(name, now).certificate


class _Abort(Exception):
    pass


class _Pipe:
    def __init__(self, network):
        self.arrived = asyncio.Queue()
        self.blocked = False
        self.on_arrival = lambda: None
        self._network = network
        self._last_arrival = 0

    def send(self, item, deliver=None):
        if not self.blocked:
            loop = asyncio.get_running_loop()
            self._last_arrival = max(self._last_arrival, loop.time()) + self._network.faults.delay()
            loop.call_at(self._last_arrival, deliver or self._deliver, item)

    def _deliver(self, item):
        self.arrived.put_nowait(item)
        self.on_arrival()


class Call:
    """The client's end, and the server's handler."""

    def __init__(self, network, life, certificate, method, metadata, read_reply=None, is_copy=False):
        self._network, self._life, self._read_reply = network, life, read_reply
        self.certificate, self.method, self._metadata = certificate, method, metadata
        self._name = f"{certificate} {method.rpartition('/')[2]}{' (copy)' * is_copy}"
        self._up, self._down = _Pipe(network), _Pipe(network)
        self._is_copy = is_copy
        self._sent, self._handler, self._server, self._status = [], None, network.server, None
        self._is_broken = False
        self._noted = set()
        life.on_death.append(self.cut)
        if self._server:
            self._server.life.on_death.append(self.cut)
        else:
            self.cut()

    def send(self, content):
        if self._life.dead or self._is_broken:
            return
        if self._network.faults.strikes("drop", f"{self._name} up"):
            self.cut(self._up)
        if self.method.endswith("Submit"):
            self._note_packing("upload", content)
        self._sent.append(content)
        self._up.send(content, self._arrive)

    def _note_packing(self, what, content):
        """Put into the trace the first chunk of each kind that shows how a paced transfer goes."""
        chunk = pb.Chunk.FromString(content)
        if chunk.HasField("start"):
            self._noted = set()
        elif chunk.data or chunk.HasField("difference"):
            kinds = {"begun"}
            if chunk.offset and not self._noted:
                kinds.add("resumed")
            if chunk.HasField("difference"):
                kinds.add("packed" if chunk.data else "unchanged")
            for kind in sorted(kinds - self._noted - {"begun"}):
                self._network.faults.note(f"{kind} {what}", self._name)
            self._noted |= kinds

    async def write(self, content):
        await self._life.thawed()
        self.send(content)

    async def read(self):
        item = self._status or await self._down.arrived.get()
        await self._life.thawed()
        if isinstance(item, bytes):
            reply = self._read_reply(item) if self._read_reply else item
            if getattr(reply, "stays_open", False):
                self._maybe_repeat()
            return reply
        self._status = code, details = item
        if code is Code.OK:
            return grpc.aio.EOF
        raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)

    async def __aiter__(self):
        while (item := await self.read()) is not grpc.aio.EOF:
            yield item

    def cancel(self):
        self._up.send(None, lambda _: self._stop_handler())
        if self.method.endswith("Submit") and self._sent and not self._life.dead:
            self._maybe_repeat()

    def add_done_callback(self, callback):
        """Only a beat uses this, and nothing else reads its answer."""
        self._down.on_arrival = lambda: callback(self)

    def cancelled(self):
        return False

    def done(self):
        return bool(self._status) or not self._down.arrived.empty()

    def cut(self, first=None):
        """What is under way in the other direction may still arrive."""
        if self._is_broken:
            return
        self._is_broken = True
        loop, notice = asyncio.get_running_loop(), self._network.faults.time_to_notice
        for pipe in (first,) if first else (self._up, self._down):
            pipe.blocked = True
        loop.call_later(notice(), self._down.arrived.put_nowait, (Code.UNAVAILABLE, "the connection broke"))
        # A site that has died may not close its connection at all, and then only its silence tells.
        is_silent = self._life.dead and self._network.faults.random.random() < 0.5
        loop.call_later(140 if is_silent else notice(), self._stop_handler)

    def _maybe_repeat(self):
        faults, sent, self._sent = self._network.faults, self._sent, []
        if faults.strikes("repeat", self._name):
            asyncio.get_running_loop().call_later(faults.delay() * 4, self._repeat, self.certificate, sent)
        if faults.strikes("impostor", self._name):
            self._repeat("impostor", sent)

    def _repeat(self, certificate, sent):
        copy = Call(self._network, self._life, certificate, self.method, self._metadata, is_copy=True)
        for content in sent:
            copy._up.send(content, copy._arrive)
        asyncio.get_running_loop().call_later(5, copy.cut)

    def _arrive(self, content):
        self._up.arrived.put_nowait(content)
        self._network.last_arrivals[self.certificate] = asyncio.get_running_loop().time()
        server = self._server
        if self._handler is None and server and server is self._network.server and not server.life.dead:
            self._handler = asyncio.get_running_loop().create_task(
                self._handle(), context=server.context.copy()
            )
            server.calls.append(self)

    def _stop_handler(self):
        self._down.blocked = True
        if self._handler:
            self._handler.cancel()
        self._handler = self._handler or False

    async def _handle(self):
        details = SimpleNamespace(method=self.method)
        handler = next(filter(None, (generic.service(details) for generic in self._server.handlers)))
        context = _Context(self, handler.request_deserializer or bytes, handler.response_serializer or bytes)
        try:
            if handler.stream_stream:
                await handler.stream_stream(None, context)
            else:
                await (handler.unary_unary or handler.unary_stream)(await context.read(), context)
            self._down.send((Code.OK, ""))
        except _Abort as abort:
            self._down.send(abort.args)
        except Exception as error:
            self._network.on_error(error)
        finally:
            self._network.on_call_ended(self.certificate)

    def _answer(self, message, content):
        if self._server.life.dead:
            return
        if self.method.endswith("Fetch"):
            self._note_packing("download", content)
        is_directive = self.method.endswith("Join")
        self._network.on_answer(
            self.certificate, pb.Directive.FromString(content) if is_directive else message
        )
        if self._network.faults.strikes("drop", f"{self._name} down"):
            self.cut(self._down)
        self._down.send(content)


class _Context:
    def __init__(self, call, deserialize, serialize):
        self._call, self._deserialize, self._serialize = call, deserialize, serialize

    def invocation_metadata(self):
        return self._call._metadata

    def auth_context(self):
        name = self._call.certificate
        return {"x509_common_name": [name.encode()], "x509_pem_cert": [_certificate(name)]}

    def peer(self):
        return self._call.certificate

    async def read(self):
        return self._deserialize(await self._call._up.arrived.get())

    async def write(self, message):
        self._call._answer(message, self._serialize(message))
        await asyncio.sleep(0)

    async def abort(self, code, details):
        raise _Abort(code, details)


class _Channel:
    def __init__(self, network, certificate):
        self._network, self._certificate, self._calls = network, certificate, []

    def unary_stream(self, method, serialize, read_reply=None):
        def start(request, metadata=()):
            call = self.stream_stream(method, None, read_reply)(metadata)
            call.send(serialize(request))
            return call

        return start

    unary_unary = unary_stream

    def stream_stream(self, method, _, read_reply):
        def start(metadata):
            call = Call(self._network, Life.current(), self._certificate, method, metadata, read_reply)
            self._calls.append(call)
            return call

        return start

    async def channel_ready(self):
        while not self._network.server or self._network.server.life.dead:
            await asyncio.sleep(0.5)

    async def close(self, _):
        for call in self._calls:
            call.cut()
            call._down.arrived.put_nowait((Code.CANCELLED, "the channel was closed"))


class _Server:
    def __init__(self, network):
        self._network, self.life, self.calls = network, Life.current(), []

    def add_generic_rpc_handlers(self, handlers):
        self.handlers = handlers

    async def start(self):
        self.context = contextvars.copy_context()
        self._network.server = self
        self.life.on_death.append(self._drop_calls)

    async def stop(self, _):
        self._drop_calls()

    def _drop_calls(self):
        if self._network.server is self:
            self._network.server = None
        for call in self.calls:
            call.cut()
            call._stop_handler()


class Network:
    """A certificate is only its name here."""

    def __init__(self, faults, on_answer, on_call_ended, on_error):
        self.faults = faults
        self.on_answer, self.on_call_ended, self.on_error = on_answer, on_call_ended, on_error
        self.server = None
        self.last_arrivals = {}

    def open_channel(self, _, certificate, proxy=None, server_name=None):
        return _Channel(self, certificate)

    def bind_server(self, *_):
        return _Server(self), 0
