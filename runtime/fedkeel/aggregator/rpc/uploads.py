"""The Submit call: reports, and the tensors that come with them."""

import asyncio
from collections.abc import AsyncIterator

from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.rpc.arrivals import Arrivals
from fedkeel.aggregator.rpc.calls import Code, Context, Gate, Transfer
from fedkeel.aggregator.rpc.transfer_limits import OnePerSite
from fedkeel.aggregator.storage_wait import RETRY_SECONDS, StorageWait
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Outcome, Report
from fedkeel.storage.folder import is_disk_full
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.staging import Staging
from fedkeel.transport import chunks, messages
from fedkeel.transport.messages import ProtocolError


class Uploads:
    """Takes reports from sites.

    A report counts only once its whole upload has arrived and has been checked.
    """

    def __init__(
        self, gate: Gate, driver: Driver, arrivals: Arrivals, staging: Staging, storage_wait: StorageWait
    ) -> None:
        self._gate = gate
        self._driver = driver
        self._arrivals = arrivals
        self._staging = staging
        self._storage_wait = storage_wait
        self._one_per_site = OnePerSite()

    async def submit(self, _: AsyncIterator[bytes], context: Context) -> None:
        site, _instance = await self._gate.authorize(context)
        is_first = True
        while await self._take_report(site, context, is_first):
            is_first = False

    async def _take_report(self, site: str, context: Context, is_first: bool) -> bool:
        """Return whether the call can carry another report."""
        upload = None
        has_no_room = False
        async with Transfer(context) as transfer, self._one_per_site.transfer(site):
            content = await (
                self._arrivals.read(site, transfer) if is_first else self._await_next_report(site, context)
            )
            if content is None:
                return False
            first = chunks.parse(content)
            sent = messages.read_report(first.fields.report)
            report = screen(sent)
            stays_open = first.fields.keep_open
            if report.has_tensors and self._arrivals.is_wanted(site, report):
                try:
                    upload = await self._arrivals.receive(site, report, first, transfer)
                except (TensorError, ProtocolError) as error:
                    # The epsilon stays, because the upload has left the site even so.
                    report = screen(
                        Report(report.order, Outcome.REFUSED, message=str(error), epsilon=report.epsilon)
                    )
                    # The call has to end, because more chunks of this upload may be on their way.
                    stays_open = False
                except TimeoutError:
                    # This is an OSError too, but Transfer answers it.
                    raise
                except OSError as error:
                    has_no_room = self._note_storage_error(site, error)
                    stays_open = False
        if has_no_room:
            # The pause is here because the site sends the upload again as soon as this call ends.
            await asyncio.sleep(RETRY_SECONDS)
            await context.abort(Code.RESOURCE_EXHAUSTED, "the aggregator's disk is full")
        await self._gate.authorize(context, is_under_way=True)
        verdict = self._driver.accept(site, report, upload)
        # The staging buffer should come free when the upload has been reduced, and not only when this call
        # ends.
        del upload
        refusal = report.message if report.outcome is not sent.outcome else ""
        await context.write(
            messages.write_receipt(messages.Receipt(verdict, self._driver.id, refusal, stays_open))
        )
        return stays_open

    def _note_storage_error(self, site: str, error: OSError) -> bool:
        """Return whether the disk is only full. Any other error fails the run."""
        if not is_disk_full(error):
            self._driver.fail(error)
            return False
        self._arrivals.drop_unfinished(even_if_wanted=True)
        self._staging.sweep(everything=True)
        self._storage_wait.begin_for_upload(site, error)
        return True

    async def _await_next_report(self, site: str, context: Context) -> bytes | None:
        """Wait for as long as the site's next task takes. Return None if the site ends the call."""
        content = await context.read()
        if not isinstance(content, bytes):
            return None
        await self._gate.authorize(context)
        self._arrivals.count(site, content)
        return content
