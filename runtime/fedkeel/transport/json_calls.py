"""Makes and serves gRPC calls whose request and answer are each one record, as JSON."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from pydantic import ValidationError

from fedkeel.pki.credentials import Credentials
from fedkeel.status.history import Record
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected, open_channel, translated_errors
from fedkeel.transport.proxies import Proxy

R = TypeVar("R", bound=Record)

_NOT_UNDERSTOOD = "is not understood; install the same fedkeel release on both sides"


class JsonClient:
    """Calls the methods of one service over one connection."""

    def __init__(
        self,
        service: str,
        address: str,
        credentials: Credentials,
        max_answer_bytes: int,
        proxy: Proxy | None = None,
        server_name: str | None = None,
    ) -> None:
        self._service = service
        self._channel = open_channel(address, credentials, proxy, server_name, max_answer_bytes)

    async def call(self, method: str, request: Record, answer: type[R], timeout_seconds: float) -> R:
        invoke: Any = self._channel.unary_unary(f"/{self._service}/{method}", None, None)
        with translated_errors():
            content = await invoke(request.to_json().encode(), timeout=timeout_seconds)
        try:
            return answer.model_validate_json(content)
        except ValidationError:
            raise Incompatible(f"the answer to {method} {_NOT_UNDERSTOOD}") from None

    async def close(self) -> None:
        await self._channel.close(None)


@dataclass(frozen=True)
class Method(Generic[R]):
    """One method of a service.

    `answer` is given the request and the caller's certificate. If it raises Rejected or CallFailed, the
    caller gets the same error.
    """

    request: type[R]
    answer: Callable[[R, bytes], Awaitable[Record]]

    async def handle(self, content: bytes, context: grpc.aio.ServicerContext[Any, Any]) -> bytes:
        try:
            request = self.request.model_validate_json(content)
        except ValidationError:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, f"the request {_NOT_UNDERSTOOD}")
        [certificate] = context.auth_context()["x509_pem_cert"]
        try:
            return (await self.answer(request, certificate)).to_json().encode()
        except Rejected as error:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except CallFailed as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))


def json_service(name: str, methods: Mapping[str, Method[Any]]) -> grpc.GenericRpcHandler:
    handlers: dict[str, Any] = {
        title: grpc.unary_unary_rpc_method_handler(method.handle) for title, method in methods.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)
