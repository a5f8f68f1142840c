"""A pod that is not its site's first. It runs the site's command whenever the first pod does."""

import contextlib
import logging
import os
import select
import socket
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedkeel.collaborator.process import orphans
from fedkeel.process import describe_exit
from fedkeel.scripts.command import Command
from fedkeel.scripts.pods.messages import Dismiss, Ended, Hello, Link, Start
from fedkeel.scripts.pods.variables import group_variables
from fedkeel.spec.pods import GROUP_VARIABLE

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_CONNECT_SECONDS = 2
"""The time for each of the first pod's addresses. DNS may still list one that lies on a dead node."""
_REMINDER_SECONDS = 60
_GRACE_SECONDS = 3
"""How long the command may go on after it has ended on the first pod."""


@dataclass(frozen=True, kw_only=True)
class OtherPod:
    """One of a site's other pods. Its process may start no children besides the command."""

    site: str
    number: int
    first_pod: tuple[str, int]
    words: Sequence[str]
    code: Path | None

    def serve(self) -> None:
        """Follow the first pod, and any that replaces it, until it says that the run is over."""
        orphans.adopt()
        log.info("This is pod %d of site %s. It waits for the site's first pod", self.number, self.site)
        while True:
            with contextlib.closing(self._dial()) as link:
                link.send(Hello(os.environ.get(GROUP_VARIABLE, ""), self.number, socket.gethostname()))
                order = link.receive()
                if isinstance(order, Dismiss):
                    log.info("The run is over")
                    return
                if isinstance(order, Start):
                    self._run_command(link, order)
            time.sleep(_POLL_SECONDS)

    def _dial(self) -> Link:
        """Connect to the first pod, which listens only while it is about to start the command."""
        remind_at = time.monotonic() + _REMINDER_SECONDS
        while True:
            try:
                return Link(socket.create_connection(self.first_pod, _CONNECT_SECONDS))
            except ConnectionRefusedError:
                # The first pod is there, and has no task yet.
                pass
            except OSError as error:
                if time.monotonic() > remind_at:
                    log.warning("Cannot reach the site's first pod at %s:%d: %s", *self.first_pod, error)
                    remind_at = time.monotonic() + _REMINDER_SECONDS
            time.sleep(_POLL_SECONDS)

    def _run_command(self, link: Link, start: Start) -> None:
        """Run the command until it ends here or on the first pod, and leave none of its processes behind."""
        try:
            process = self._start_command(link, start)
        except OSError as error:
            how = f"could not be started: {error}"
        else:
            how = _wait(process, link)
        log.info("The command %s", how)
        link.send(Ended(how))
        orphans.end(keep=())

    def _start_command(self, link: Link, start: Start) -> subprocess.Popen[bytes]:
        variables = group_variables(
            pods=start.pods,
            number=self.number,
            # Give the address that has answered, because the name may also lead to a lost pod.
            first_address=link.socket.getpeername()[0],
            store_port=start.store_port,
        )
        command = Command(
            self.words, site=self.site, index=start.site_index, count=start.site_count, variables=variables
        )
        log.info("Starting the command")
        return subprocess.Popen(
            command.arguments, env=command.environment, cwd=self.code, stdin=subprocess.DEVNULL
        )


def _wait(process: subprocess.Popen[bytes], link: Link) -> str:
    """Wait until the command ends or the first pod hangs up, and say in words what became of the command."""
    while process.poll() is None:
        orphans.reap(keep={process.pid})
        has_hung_up, _, _ = select.select([link], [], [], _POLL_SECONDS)
        if has_hung_up:
            break
    try:
        return describe_exit(process.wait(_GRACE_SECONDS))
    except subprocess.TimeoutExpired:
        return "is being stopped, because it no longer runs on the first pod"
