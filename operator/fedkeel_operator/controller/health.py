"""The operator's liveness probe."""

from aiohttp import web

from fedkeel_operator.controller.resync import ResyncLoop

_MAX_SECONDS_WITHOUT_LISTING = 60


class LivenessProbe:
    """Fails when the operator has not been able to list the Federations for a minute."""

    def __init__(self, resync: ResyncLoop) -> None:
        self._resync = resync

    async def answer(self, _: web.Request) -> web.Response:
        if self._resync.seconds_since_success() > _MAX_SECONDS_WITHOUT_LISTING:
            reason = self._resync.last_error or "the operator has stopped listing Federations"
            return web.Response(status=503, text=reason)
        return web.Response(text="ok")
