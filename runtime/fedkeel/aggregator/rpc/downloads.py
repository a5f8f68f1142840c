"""The Download call, by which a site gets the model or the question that its task starts from."""

from fedkeel.aggregator.downloads import Downloads
from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.rpc.calls import Code, Context, Gate, Transfer
from fedkeel.aggregator.rpc.transfer_limits import TransferLimits
from fedkeel.transport import federation_pb2 as pb


class DownloadCalls:
    """Sends the current download to whichever site asks for it."""

    def __init__(self, gate: Gate, driver: Driver, downloads: Downloads) -> None:
        self._gate = gate
        self._driver = driver
        self._downloads = downloads
        self._limits = TransferLimits()

    async def download(self, request: pb.DownloadRequest, context: Context) -> None:
        site, _ = await self._gate.authorize(context)
        download = self._downloads.current
        if download is None or download.reference.id != request.model_id:
            await context.abort(Code.NOT_FOUND, f"model {request.model_id!r:.40} is not the current one")
        parcel = download.parcel_for(request.held_model_id)
        slot = self._limits.small if parcel.fits_one_chunk() else self._limits.large
        async with Transfer(context) as transfer, self._limits.only_one_for(site), slot:
            for content in parcel.chunks():
                # Count the bytes before writing them. The site's report may close the phase even before the
                # write has returned.
                self._driver.transferred(bytes_down=len(content))
                await transfer.write(content)
                transfer.pace.moved(len(content))
