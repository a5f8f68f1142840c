"""The calls that a site makes to the desk, and that the operator makes to the gateway's control port."""

from dataclasses import dataclass

from fedkeel.consortium import names
from fedkeel.consortium.messages import (
    CONTROL_SERVICE,
    DESK_SERVICE,
    MAX_MESSAGE_BYTES,
    WAIT_SECONDS,
    Answer,
    Attendance,
    Call,
    Directory,
    Mail,
    Watch,
)
from fedkeel.consortium.signing import Signed
from fedkeel.pki.credentials import Credentials
from fedkeel.transport.json_calls import JsonClient
from fedkeel.transport.proxies import Proxy

_TIMEOUT_SECONDS = WAIT_SECONDS + 50


@dataclass(frozen=True)
class DeskClient:
    """A site's connection to the desk. Its calls raise CallFailed, Rejected or Incompatible."""

    _client: JsonClient

    @classmethod
    def open(cls, address: str, credentials: Credentials, proxy: Proxy | None) -> "DeskClient":
        name = names.server_name(names.desk_label(credentials.authority), address)
        return cls(JsonClient(DESK_SERVICE, address, credentials, MAX_MESSAGE_BYTES, proxy, name))

    async def enrol(self, enrolment: Signed) -> Signed:
        """Return the member's Card. The credentials have to be those of an invite."""
        return await self._client.call("Enrol", enrolment, Signed, _TIMEOUT_SECONDS)

    async def fetch_mail(self, call: Call) -> Mail | None:
        return (await self._client.call("Fetch", call, Answer, _TIMEOUT_SECONDS)).mail

    async def close(self) -> None:
        await self._client.close()


@dataclass(frozen=True)
class ControlClient:
    """The operator's connection to a gateway. Its calls raise CallFailed, Rejected or Incompatible."""

    _client: JsonClient

    @classmethod
    def open(cls, address: str, credentials: Credentials) -> "ControlClient":
        """`credentials` have to be for OBSERVER_NAME, from the CA of the gateway's own certificate."""
        return cls(JsonClient(CONTROL_SERVICE, address, credentials, MAX_MESSAGE_BYTES))

    async def send(self, directory: Directory) -> Attendance:
        return await self._client.call("Send", directory, Attendance, _TIMEOUT_SECONDS)

    async def watch(self, known: Attendance | None) -> Attendance:
        """Return the attendance once it differs from the known one, or after WAIT_SECONDS."""
        request = Watch(attendance_digest=known.digest if known else "")
        return await self._client.call("Watch", request, Attendance, _TIMEOUT_SECONDS)

    async def close(self) -> None:
        await self._client.close()
