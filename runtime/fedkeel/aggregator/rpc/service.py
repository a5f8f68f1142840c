"""The gRPC handlers for sites. Each one checks the caller's certificate first."""

import grpc

from fedkeel.aggregator.coordinator import Coordinator
from fedkeel.aggregator.rpc.calls import Code, Context, Transfer, authorize
from fedkeel.aggregator.rpc.joins import Joins
from fedkeel.aggregator.rpc.renewals import Issuer, Renewals
from fedkeel.aggregator.rpc.transfer_limits import Lanes
from fedkeel.aggregator.rpc.uploads import Uploads
from fedkeel.tensors.staging import Staging
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages


class SiteService:
    def __init__(self, coordinator: Coordinator, staging: Staging, issuer: Issuer | None) -> None:
        self._coordinator = coordinator
        self._joins = Joins(coordinator)
        self._uploads = Uploads(coordinator, staging)
        self._renewals = Renewals(coordinator, issuer)
        self._downloads = Lanes()

    def handler(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            messages.AGGREGATOR_SERVICE,
            {
                "Join": grpc.unary_stream_rpc_method_handler(self._joins.join, pb.JoinRequest.FromString),
                "Download": grpc.unary_stream_rpc_method_handler(
                    self._download, pb.DownloadRequest.FromString
                ),
                "Submit": grpc.stream_stream_rpc_method_handler(
                    self._uploads.submit, None, pb.Receipt.SerializeToString
                ),
                "Renew": grpc.unary_unary_rpc_method_handler(
                    self._renewals.renew, pb.RenewRequest.FromString, pb.Grant.SerializeToString
                ),
                "Beat": grpc.unary_unary_rpc_method_handler(
                    self._beat, pb.BeatRequest.FromString, pb.BeatReply.SerializeToString
                ),
            },
        )

    async def _beat(self, request: pb.BeatRequest, context: Context) -> pb.BeatReply:
        site, _ = await authorize(context, self._coordinator)
        self._coordinator.note_beat(site, is_building=request.is_building)
        return pb.BeatReply()

    async def _download(self, request: pb.DownloadRequest, context: Context) -> None:
        site, _ = await authorize(context, self._coordinator)
        download = self._coordinator.download
        if download is None or download.model_id != request.model_id:
            await context.abort(Code.NOT_FOUND, f"model {request.model_id!r:.40} is not the current one")
        parcel = download.parcel_for(request.held_model_id)
        place = self._downloads.small if parcel.fits_one_chunk() else self._downloads.large
        async with Transfer(context) as transfer, self._downloads.only_one_for(site), place:
            for content in parcel.chunks():
                # Counted first: the site's report may close the step before the write returns.
                self._coordinator.transferred(bytes_down=len(content))
                await transfer.write(content)
                transfer.pace.moved(len(content))
