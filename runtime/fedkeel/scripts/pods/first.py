"""The first pod's side: it gathers the site's other pods, starts their command, and watches them."""

import contextlib
import logging
import math
import os
import select
import socket
import time
from dataclasses import dataclass
from typing import Self

from fedkeel.scripts.pods.messages import Dismiss, Ended, Hello, Link, Start
from fedkeel.scripts.pods.variables import group_variables
from fedkeel.spec.pods import GATHERING_PORT, GROUP_VARIABLE
from fedkeel.text import printable
from fedkeel.transport import addresses

log = logging.getLogger(__name__)

_MESSAGE_SECONDS = 5
"""How long the rest of a message may take, once a pod has begun to send it."""
_REMINDER_SECONDS = 30
_DISMISSAL_SECONDS = 20
"""How long a site that has finished waits for its other pods. The operator stops them if they stay."""


@dataclass(frozen=True)
class _Pod:
    link: Link
    hello: Hello

    def __str__(self) -> str:
        return f"pod {self.hello.number} ({printable(self.hello.host)})"


class OtherPods:
    """A site's other pods, for one start of its command. Closing this ends the command on all of them."""

    def __init__(self, pods: int) -> None:
        self._pods = pods
        self._present: dict[int, _Pod] = {}

    @classmethod
    def gather(cls, pods: int, *, port: int = GATHERING_PORT, timeout_seconds: float = math.inf) -> Self:
        """Wait until all but the first of a site's `pods` have dialled in. Raise TimeoutError if they do not.

        There is no limit by default, because a pod may wait hours for a GPU. The operator reports why.
        """
        others = cls(pods)
        if pods == 1:
            return others
        deadline = time.monotonic() + timeout_seconds
        try:
            with _listen(port) as listener:
                while others._missing():
                    others._wait_for_news(listener, deadline)
        except BaseException:
            others.close()
            raise
        return others

    def start(self, *, site_index: int, site_count: int) -> dict[str, str]:
        """Have the other pods start the command, and return the variables for this pod's."""
        # A new port for each start keeps a rank that is still dying out of the next group.
        with _listen(0) as probe:
            store_port = probe.getsockname()[1]
        address = addresses.loopback()
        for pod in self._present.values():
            pod.link.send(Start(self._pods, store_port, site_index, site_count))
            address = pod.link.socket.getsockname()[0].removeprefix("::ffff:")
        return group_variables(pods=self._pods, number=0, first_address=address, store_port=store_port)

    def loss(self) -> str | None:
        """Say which pod has stopped running the command, and why. Return None if all still run it."""
        stopped = self._readable()
        return _describe_loss(stopped) if stopped else None

    def wait_until_ended(self, deadline: float) -> None:
        """Wait until the command has ended on every pod, or until `time.monotonic` reaches the deadline."""
        for pod in self._present.values():
            if (seconds_left := deadline - time.monotonic()) > 0:
                pod.link.receive(seconds_left)

    def dismiss(self) -> None:
        for pod in self._present.values():
            pod.link.send(Dismiss())

    def close(self) -> None:
        for pod in self._present.values():
            pod.link.close()
        self._present = {}

    def _missing(self) -> list[int]:
        return [number for number in range(1, self._pods) if number not in self._present]

    def _readable(self) -> list[_Pod]:
        pods = list(self._present.values())
        links, _, _ = select.select([pod.link for pod in pods], [], [], 0)
        return [pod for pod in pods if pod.link in links]

    def _wait_for_news(self, listener: socket.socket, deadline: float) -> None:
        """Admit the next pod that dials in, and forget those that have gone meanwhile."""
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            raise TimeoutError
        listener.settimeout(min(seconds_left, _REMINDER_SECONDS))
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            log.warning(
                "Still waiting for these pods of the site: %s. If they run, see whether their logs say that "
                "they cannot reach this one",
                ", ".join(map(str, self._missing())),
            )
        else:
            self._admit(Link(connection))
        # A pod says nothing more until it is started, so one that can be read from has gone.
        for pod in self._readable():
            self._present.pop(pod.hello.number).link.close()

    def _admit(self, link: Link) -> None:
        hello = link.receive(_MESSAGE_SECONDS)
        # A pod of another site may come here, if DNS still gives it an address that is now this pod's.
        group = os.environ.get(GROUP_VARIABLE, "")
        if not (isinstance(hello, Hello) and hello.group == group and 0 < hello.number < self._pods):
            link.close()
            return
        if replaced := self._present.get(hello.number):
            replaced.link.close()
        self._present[hello.number] = _Pod(link, hello)


def wait_for_other_pods(pods: int) -> None:
    """Return once all of a site's pods are there. Until then the site cannot work, and should not join."""
    log.info("Waiting until all %d pods of the site are there", pods)
    OtherPods.gather(pods).close()


def dismiss_other_pods(pods: int, *, port: int = GATHERING_PORT) -> None:
    """Tell the site's other pods to exit, or none of them if one is missing."""
    with contextlib.suppress(TimeoutError):
        others = OtherPods.gather(pods, port=port, timeout_seconds=_DISMISSAL_SECONDS)
        others.dismiss()
        others.close()


def _describe_loss(stopped: list[_Pod]) -> str:
    """Name one of these pods. A pod that has gone comes first, because the others may have ended for that."""
    last_words = [(pod, pod.link.receive(_MESSAGE_SECONDS)) for pod in stopped]
    endings = []
    for pod, message in last_words:
        if not isinstance(message, Ended):
            return f"{pod} was lost"
        endings.append(f"the command on {pod} {printable(message.how)}")
    return endings[0]


def _listen(port: int) -> socket.socket:
    host = addresses.bindable("::")
    if addresses.is_ipv6(host):
        return socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((host, port))
