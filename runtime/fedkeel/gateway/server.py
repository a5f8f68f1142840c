"""Puts a gateway together: the router, the desk's servers and the operator's control port."""

import asyncio
import logging
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedkeel.consortium import names
from fedkeel.consortium.messages import (
    CONTROL_SERVICE,
    DESK_SERVICE,
    MAX_MESSAGE_BYTES,
    Attendance,
    Call,
    DeskKeys,
    Directory,
    Watch,
)
from fedkeel.consortium.signing import Signed
from fedkeel.gateway.desk import Desk
from fedkeel.gateway.router import Router
from fedkeel.pki.credentials import OBSERVER_NAME, Credentials, CredentialsSource
from fedkeel.pki.identity import Identity
from fedkeel.transport import addresses
from fedkeel.transport.channels import Rejected, bind_server
from fedkeel.transport.json_calls import Method, json_service

log = logging.getLogger(__name__)

LocateRun = Callable[[str], tuple[str, int]]
"""Returns the host and port of the aggregator of the run with this ID."""


@dataclass
class _DeskServer:
    """The gRPC server for the sites that trust one CA. It listens on loopback, behind the router."""

    credentials: Credentials
    server: Any = None
    port: int = 0


class Gateway:
    """One consortium's gateway. `credentials` are those of its control port."""

    def __init__(self, credentials: CredentialsSource, locate_run: LocateRun) -> None:
        self._credentials = credentials
        self._locate_run = locate_run
        self._loopback = addresses.loopback()
        self._desk = Desk()
        self._desk_servers: dict[str, _DeskServer] = {}
        self._runs: set[str] = set()
        self._taking = asyncio.Lock()

    async def serve(self, address: str, control_address: str) -> None:
        """Serve until cancelled."""
        control, _ = bind_server(control_address, self._credentials, MAX_MESSAGE_BYTES)
        methods: dict[str, Method[Any]] = {
            "Send": Method(Directory, self._take),
            "Watch": Method(Watch, self._watch),
        }
        control.add_generic_rpc_handlers([json_service(CONTROL_SERVICE, methods)])
        await control.start()
        router = await asyncio.start_server(Router(self._locate).serve, sock=_listen_on(address))
        log.info("Serving sites at %s, and the operator at %s", address, control_address)
        try:
            await asyncio.Event().wait()
        finally:
            router.close()
            for server in (control, *(desk.server for desk in self._desk_servers.values())):
                await server.stop(None)

    def _locate(self, label: str) -> tuple[str, int] | None:
        # Without a directory, the desk would tell every member that it is revoked.
        if (desk := self._desk_servers.get(label)) and self._desk.has_directory:
            return self._loopback, desk.port
        run = label.removeprefix(names.RUN_PREFIX)
        if run == label or not re.fullmatch(names.ID_PATTERN, run):
            return None
        # Strangers must not keep the gateway busy with DNS. But runs go on while it has no directory.
        if self._desk.has_directory and run not in self._runs:
            return None
        return self._locate_run(run)

    async def _take(self, directory: Directory, certificate: bytes) -> Attendance:
        _require_the_operator(certificate)
        async with self._taking:
            wanted = {names.desk_label(keys.authority.encode()): keys for keys in directory.desks}
            for label, keys in wanted.items():
                await self._serve_desk(label, keys)
            # This comes last, because the operator does not send a directory again once the desk holds it.
            self._desk.take(directory)
            self._runs = set(directory.runs)
            for label in self._desk_servers.keys() - wanted.keys():
                await self._desk_servers.pop(label).server.stop(None)
        return self._desk.attendance()

    async def _serve_desk(self, label: str, keys: DeskKeys) -> None:
        credentials = Credentials(keys.authority.encode(), keys.certificate.encode(), keys.key.encode())
        if running := self._desk_servers.get(label):
            if running.credentials != credentials:
                running.credentials = credentials
            return
        desk = _DeskServer(credentials)
        desk.server, desk.port = bind_server(addresses.join(self._loopback, 0), lambda: desk.credentials)
        methods: dict[str, Method[Any]] = {
            "Enrol": Method(Signed, self._desk.enrol),
            "Fetch": Method(Call, self._desk.fetch),
        }
        desk.server.add_generic_rpc_handlers([json_service(DESK_SERVICE, methods)])
        await desk.server.start()
        self._desk_servers[label] = desk

    async def _watch(self, watch: Watch, certificate: bytes) -> Attendance:
        _require_the_operator(certificate)
        await self._desk.wait_until(lambda: self._desk.attendance().digest != watch.attendance_digest)
        return self._desk.attendance()


def _require_the_operator(certificate: bytes) -> None:
    if Identity.of(certificate).site != OBSERVER_NAME:
        raise Rejected("only the operator may call the control port")


def _listen_on(address: str) -> socket.socket:
    host, port = addresses.split(address)
    host = addresses.bindable(host)
    family = socket.AF_INET6 if addresses.is_ipv6(host) else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
