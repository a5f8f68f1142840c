"""The gRPC handlers for the operator and the launcher."""

import asyncio

import grpc

from fedkeel.aggregator.monitor import Monitor
from fedkeel.aggregator.rpc.calls import Code, Context, require_name
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.rounds.machine import RoundMachine
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.observer import CONTROL_SERVICE

_STATUS_INTERVAL_SECONDS = 0.1
_MAX_STATUS_INTERVAL_SECONDS = 2
_STATUS_SHARE_OF_TIME = 0.05
"""A status takes long to make while thousands of sites have a task, so it is then made less often."""


class ControlService:
    """Lets an observer follow the run, and release the aggregator once the run has ended."""

    def __init__(self, monitor: Monitor, machine: RoundMachine) -> None:
        self._monitor = monitor
        self._machine = machine
        self.released = asyncio.Event()

    def handler(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            CONTROL_SERVICE,
            {
                "Watch": grpc.unary_stream_rpc_method_handler(
                    self._watch, pb.WatchRequest.FromString, pb.Status.SerializeToString
                ),
                "Release": grpc.unary_unary_rpc_method_handler(
                    self._release, pb.ReleaseRequest.FromString, pb.ReleaseReply.SerializeToString
                ),
            },
        )

    async def _watch(self, _: pb.WatchRequest, context: Context) -> None:
        await require_name(context, OBSERVER_NAME)
        clock = asyncio.get_running_loop().time
        while True:
            changed = self._monitor.changes.next
            started_at = clock()
            status = pb.Status(json=self._monitor.status().to_json())
            interval = min((clock() - started_at) / _STATUS_SHARE_OF_TIME, _MAX_STATUS_INTERVAL_SECONDS)
            await context.write(status)
            # Changes that come faster than this are sent as one.
            await asyncio.sleep(max(interval, _STATUS_INTERVAL_SECONDS))
            await changed.wait()

    async def _release(self, _: pb.ReleaseRequest, context: Context) -> pb.ReleaseReply:
        await require_name(context, OBSERVER_NAME)
        if not self._machine.ending:
            await context.abort(Code.FAILED_PRECONDITION, "the run has not ended")
        self.released.set()
        return pb.ReleaseReply()
