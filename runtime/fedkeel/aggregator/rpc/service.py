"""The gRPC service for sites. Each of its handlers checks the caller's certificate first."""

import grpc

from fedkeel.aggregator.rpc.downloads import DownloadCalls
from fedkeel.aggregator.rpc.joins import Joins
from fedkeel.aggregator.rpc.renewals import Renewals
from fedkeel.aggregator.rpc.uploads import Uploads
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages


def site_service(
    joins: Joins, downloads: DownloadCalls, uploads: Uploads, renewals: Renewals
) -> grpc.GenericRpcHandler:
    """Return the gRPC handler of the sites' calls.

    A message that carries tensors is left as bytes, because its handler frames it.
    """
    return grpc.method_handlers_generic_handler(
        messages.AGGREGATOR_SERVICE,
        {
            "Join": grpc.unary_stream_rpc_method_handler(joins.join, pb.JoinRequest.FromString),
            "Fetch": grpc.stream_stream_rpc_method_handler(downloads.fetch, pb.DownloadRequest.FromString),
            "Download": grpc.unary_stream_rpc_method_handler(
                downloads.download, pb.DownloadRequest.FromString
            ),
            "Submit": grpc.stream_stream_rpc_method_handler(
                uploads.submit, None, pb.Receipt.SerializeToString
            ),
            "Renew": grpc.unary_unary_rpc_method_handler(
                renewals.renew, pb.RenewRequest.FromString, pb.Grant.SerializeToString
            ),
            "Beat": grpc.unary_unary_rpc_method_handler(
                joins.beat, pb.BeatRequest.FromString, pb.BeatReply.SerializeToString
            ),
        },
    )
