"""Keeps a site in touch with the desk: it reports the site's decisions, and stores the mail that comes."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from importlib.metadata import version

from fedkeel.consortium.calls import DeskClient
from fedkeel.consortium.messages import Call, Decision, Standing
from fedkeel.external.preflight import Blocked, Route, explain
from fedkeel.pki.credentials import Credentials
from fedkeel.process import first_finished
from fedkeel.standing.keys import Enrolled, Keys, route_to_desk
from fedkeel.text import printable
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 15


@dataclass(frozen=True)
class Errand:
    """What the site has to say at the desk, and how it gets there."""

    enrolled: Enrolled
    proxy: str | None
    decisions: dict[str, Decision]


class Courier:
    """Calls the desk again and again. A call waits there until there is new mail, or for a few seconds."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._version = version("fedkeel")
        self._errand: Errand | None = None
        self._has_new_errand = asyncio.Event()
        self._connection: tuple[Route, Credentials, DeskClient] | None = None
        self._problem: str | None = None
        self.has_news = asyncio.Event()
        self.is_revoked = False

    @property
    def is_connected(self) -> bool:
        return self._problem == ""

    def send(self, errand: Errand) -> None:
        if errand != self._errand:
            self._errand = errand
            self._has_new_errand.set()

    async def serve(self) -> None:
        try:
            await self._has_new_errand.wait()
            while self._errand:
                self._has_new_errand.clear()
                await first_finished(self._keep_calling(self._errand), self._has_new_errand.wait())
        finally:
            await self._hang_up()

    async def _keep_calling(self, errand: Errand) -> None:
        pause = _FIRST_PAUSE_SECONDS
        mail_digest = errand.enrolled.mail_digest
        while True:
            try:
                # After a failure the site asks for its mail anew, so that the desk answers at once.
                mail_digest = await self._call(errand, mail_digest if self.is_connected else "")
            except (CallFailed, Rejected, Incompatible, ValueError, OSError) as error:
                self._note(
                    await self._explain(error), is_revoked=self.is_revoked or isinstance(error, Rejected)
                )
                await self._hang_up()
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._note("", is_revoked=False)
                pause = _FIRST_PAUSE_SECONDS

    async def _call(self, errand: Errand, mail_digest: str) -> str:
        """Make one call, and return the digest of the mail that the site then has."""
        standing = Standing(version=self._version, decisions=errand.decisions)
        desk = await self._desk(errand)
        mail = await desk.fetch_mail(Call(standing=standing, mail_digest=mail_digest))
        if mail is None:
            return mail_digest
        # This raises ValueError for mail that the operator has not signed.
        errand.enrolled.membership.opened(mail)
        self._keys.keep_mail(mail)
        self.has_news.set()
        return mail.digest

    async def _desk(self, errand: Errand) -> DeskClient:
        credentials = errand.enrolled.credentials
        route = route_to_desk(errand.enrolled.membership.address, credentials.authority, errand.proxy)
        if self._connection and self._connection[:2] != (route, credentials):
            await self._hang_up()
        if self._connection is None:
            self._connection = route, credentials, DeskClient.open(route.address, credentials, route.proxy)
        return self._connection[2]

    async def _hang_up(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            await connection[2].close()

    async def _explain(self, error: Exception) -> str:
        if not (isinstance(error, CallFailed) and self._connection):
            return printable(str(error))
        try:
            return printable(await asyncio.to_thread(explain, self._connection[0], error))
        except Blocked as blocked:
            return f"{blocked.step}: {blocked}"
        except OSError:
            return printable(str(error))

    def _note(self, problem: str, *, is_revoked: bool) -> None:
        if is_revoked != self.is_revoked:
            self.is_revoked = is_revoked
            self.has_news.set()
        if problem and problem != self._problem:
            log.warning("Out of touch with the consortium, and trying again. %s", problem)
        if not problem and not self.is_connected:
            log.info("In touch with the consortium")
        self._problem = problem
        with contextlib.suppress(OSError):
            self._keys.note_contact(problem)
