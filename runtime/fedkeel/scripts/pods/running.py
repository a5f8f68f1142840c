"""One start of the user's command on all of a site's pods, as the first pod sees it."""

import time
from collections.abc import Sequence
from pathlib import Path

from fedkeel.api import Site
from fedkeel.scripts.command import Command
from fedkeel.scripts.messages import Message
from fedkeel.scripts.pods.first import OtherPods
from fedkeel.scripts.running import RunningCommand
from fedkeel.usercode import ScriptFailed

_REPORT_SECONDS = 3
"""How long rank 0 gets to report a failure on another pod. It knows more, such as the rank's traceback."""


class RunningOnPods(RunningCommand):
    """The command on the first pod. It also fails when the command on another pod ends."""

    def __init__(
        self, words: Sequence[str], folder: Path | None, greeting: Message, site: Site, others: OtherPods
    ) -> None:
        self._others = others
        self._loss: str | None = None
        self._lost_at = 0.0
        self._may_run_until = 0.0
        """After the last task, the time until which the other pods may run the code after the loop."""
        try:
            variables = others.start(site_index=site.index, site_count=site.count)
            command = Command(words, site=site.name, index=site.index, count=site.count, variables=variables)
            super().__init__(command, folder, greeting)
        except BaseException:
            others.close()
            raise

    def receive(self) -> Message | None:
        try:
            message = super().receive()
        except ScriptFailed as error:
            # Mention only a loss that came first. One that follows this pod's failure is its consequence.
            if self._loss:
                raise ScriptFailed(f"{self._loss}; {error}", error.exception_type, error.traceback) from None
            raise
        if message:
            return message
        if self._loss is None:
            self._loss = self._others.loss()
            self._lost_at = time.monotonic()
        elif time.monotonic() - self._lost_at > _REPORT_SECONDS:
            raise ScriptFailed(f"{self._loss}; see the site's logs")
        return None

    def close(self, seconds: float) -> None:
        self._may_run_until = time.monotonic() + seconds
        super().close(seconds)

    def kill(self) -> None:
        self._others.wait_until_ended(self._may_run_until)
        self._others.close()
        super().kill()
