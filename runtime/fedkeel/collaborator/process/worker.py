"""The learners' process. It has no gRPC in it, so a DataLoader may fork and a crash costs only a task."""

import atexit
import contextlib
import faulthandler
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from typing import BinaryIO

from fedkeel.collaborator.executor import Executor
from fedkeel.collaborator.process import streams
from fedkeel.collaborator.process.ipc import (
    ABORT_GRACE_SECONDS,
    BUILT,
    DONE,
    REQUEST,
    RESUMABLE,
    Abort,
    LearnerSource,
    Run,
    Start,
)
from fedkeel.collaborator.process.site_isolation import SiteIsolation
from fedkeel.collaborator.site import Signals
from fedkeel.debugging import folder as debugger
from fedkeel.tensors.shared_buffer import SharedBuffer

_SITE_PROCESS_ID = os.getppid()


@dataclass
class _Work:
    """A request, and the abort that may have come for it since."""

    request: Start | Run
    abort: Abort | None = None


def main(socket_descriptor: int, *buffer_descriptors: int) -> None:
    streams.set_up()
    faulthandler.enable()
    atexit.register(_end_children_if_abandoned)
    # Ignore SIGINT, because the site's process decides when this one ends. An empty handler is used, because
    # the learner's children would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    for descriptor in (socket_descriptor, *buffer_descriptors):
        os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=socket_descriptor)
    pending: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
    is_closing_one = threading.Event()
    threading.Thread(
        target=_listen, args=(channel.makefile("rb"), pending, is_closing_one), daemon=True
    ).start()
    sites: dict[str, tuple[LearnerSource, Executor]] = {}
    isolation = SiteIsolation()

    def switch_to(source: LearnerSource) -> None:
        isolation.switch_to(source)
        streams.switch_to(source.site)

    while work := pending.get():
        request = work.request
        if isinstance(request, Start):
            source = request.build.source
            switch_to(source)
            buffers = SharedBuffer(request.inbox), SharedBuffer(request.outbox)
            sites[source.site] = source, Executor(request.build, *buffers)
            _send(channel, BUILT)
        else:
            source, executor = sites[request.site]
            switch_to(source)
            done = executor.run(request, _signals(work, channel))
            # Quitting the debugger stops the run. A report before that would count as a failed attempt.
            while debugger.has_quit() and not work.abort:
                time.sleep(debugger.POLL_SECONDS)
            _send(channel, DONE.dump_json(done) + b"\n")
    for source, executor in sites.values():
        is_closing_one.set()
        switch_to(source)
        try:
            executor.close()
        except Exception:
            traceback.print_exc()


def _signals(work: _Work, channel: socket.socket) -> Signals:
    return Signals(
        is_aborted=lambda: work.abort is not None,
        is_interrupted=lambda: bool(work.abort and work.abort.is_still_wanted),
        announce_resumable=lambda: _send(channel, RESUMABLE),
    )


def _send(channel: socket.socket, line: bytes) -> None:
    # Ignore an error, which means that the site's process has gone. The listener then ends this process.
    with contextlib.suppress(OSError):
        channel.sendall(line)


def _listen(
    lines: BinaryIO, pending: "queue.SimpleQueue[_Work | None]", is_closing_one: threading.Event
) -> None:
    work = None
    close_seconds: float = ABORT_GRACE_SECONDS
    try:
        for line in lines:
            request = REQUEST.validate_json(line)
            if isinstance(request, Start):
                close_seconds = request.build.source.close_seconds
            if not isinstance(request, Abort):
                work = _Work(request)
                pending.put(work)
            elif work:
                work.abort = request
    except ConnectionError:
        pass
    finally:
        # The site's process has gone, perhaps killed. A learner that does not return must not outlive it.
        if work:
            work.abort = work.abort or Abort()
        pending.put(None)
        seconds: float = ABORT_GRACE_SECONDS
        while is_closing_one.wait(seconds) or debugger.is_in_use():
            is_closing_one.clear()
            seconds = close_seconds
        _end_children_if_abandoned()
        os._exit(1)


def _end_children_if_abandoned() -> None:
    """End the processes that a learner left behind, if the site's process is not there to do that."""
    if os.getppid() != _SITE_PROCESS_ID:
        from fedkeel.collaborator.process import orphans

        if orphans.can_be_found():
            orphans.adopt()
            orphans.end(keep=())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
