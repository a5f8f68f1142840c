"""The learner's process. It has no gRPC in it, so a DataLoader may fork and a crash costs only a task."""

import faulthandler
import os
import queue
import signal
import socket
import sys
import threading
from typing import BinaryIO

from fedkeel.collaborator.exchange import ABORT_GRACE_SECONDS, DONE, REQUEST, Abort, Build, Run, SharedBuffer
from fedkeel.collaborator.executor import Executor

_Work = tuple[Build | Run, threading.Event] | None


def main(socket_descriptor: int, inbox_descriptor: int, outbox_descriptor: int) -> None:
    faulthandler.enable()
    # The collaborator decides when this process ends. SIG_IGN would pass on to the learner's children.
    signal.signal(signal.SIGINT, lambda *_: None)
    for descriptor in (socket_descriptor, inbox_descriptor, outbox_descriptor):
        os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=socket_descriptor)
    inbox, outbox = SharedBuffer(inbox_descriptor), SharedBuffer(outbox_descriptor)
    pending: queue.SimpleQueue[_Work] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel.makefile("rb"), pending), daemon=True).start()
    executor = None
    while work := pending.get():
        request, aborted = work
        reply = b""
        if isinstance(request, Build):
            executor = Executor(request, inbox, outbox)
        elif executor:
            reply = DONE.dump_json(executor.run(request, aborted.is_set))
        try:
            channel.sendall(reply + b"\n")
        except OSError:
            break
    if executor:
        executor.close()


def _listen(lines: BinaryIO, pending: "queue.SimpleQueue[_Work]") -> None:
    aborted = threading.Event()
    try:
        for line in lines:
            request = REQUEST.validate_json(line)
            if isinstance(request, Abort):
                aborted.set()
            else:
                aborted = threading.Event()
                pending.put((request, aborted))
    except ConnectionError:
        pass
    finally:
        # The collaborator has gone, perhaps killed. A learner that does not return must not outlive it.
        aborted.set()
        pending.put(None)
        deadline = threading.Timer(ABORT_GRACE_SECONDS, os._exit, [1])
        deadline.daemon = True
        deadline.start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
