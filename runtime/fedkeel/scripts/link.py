"""A script's link to its site. Rank 0 has the socket, and the other ranks follow rank 0."""

import atexit
import os
import queue
import socket
import sys
import threading
import time
from types import TracebackType
from typing import TYPE_CHECKING, Any

from fedkeel import debugging
from fedkeel.debugging.folder import has_quit
from fedkeel.scripts.messages import NO_SITE_WAITS, SOCKET_VARIABLE, STAY_IN_LOOP, Channel, Message, unpack
from fedkeel.tensors.dtypes import Bytes
from fedkeel.usercode import describe_exception, users_traceback

if TYPE_CHECKING:
    from fedkeel.scripts.ranks import Ranks

_CAUSE_SECONDS = 0.5
"""How long a rank holds back its exception, so that another rank's death that caused it is told first."""


class Link:
    """Receives the site's calls on every rank, and sends rank 0's answers.

    It reports an exception that ends the script, and ends the script if the site has gone.
    """

    def __init__(self) -> None:
        # Lightning and others set WORLD_SIZE alone for processes of their own making.
        has_ranks = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1
        self._channel: Channel | None = None
        self._ranks: Ranks | None = None
        self._calls: queue.SimpleQueue[Bytes] = queue.SimpleQueue()
        self._call_number = 0
        self._aborted_call = 0
        """On rank 0, the number of the last call that the site has aborted."""
        self._checks = 0
        self._aborted_from_check: int | None = None
        if not has_ranks or int(os.environ["RANK"]) == 0:
            self._channel = _connect()
            threading.Thread(target=self._listen, args=[self._channel], daemon=True).start()
        if has_ranks:
            from fedkeel.scripts import ranks

            self._ranks = ranks.Ranks(self._tell_failure)
            atexit.register(self._on_exit)
        self.send({"type": "connected", "ranks": self._ranks.size if self._ranks else 1})
        self._earlier_hook = sys.excepthook
        sys.excepthook = self._on_exception

    @property
    def is_first(self) -> bool:
        return self._channel is not None

    @property
    def is_alone(self) -> bool:
        return self._ranks is None

    def send(self, message: Message) -> None:
        if self._channel:
            self._channel.send(message)

    def receive(self) -> Message:
        content = self._calls.get() if self._channel else None
        if self._ranks:
            content = self._ranks.broadcast(content)
        assert content is not None
        self._call_number += 1
        self._checks = 0
        self._aborted_from_check = None
        return unpack(content)

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's JSON value for the current call. Ranks other than 0 get an empty list."""
        return self._ranks.gather(f"answer/{self._call_number}", value) if self._ranks else [value]

    def agree_on_shards(self, count: int) -> bool:
        """Say how many sharded tensors this rank is about to gather, and return whether all ranks will.

        Every rank calls this once in each task. One that has nothing to gather does not wait.
        """
        if self._ranks is None:
            return True
        key = f"shards/{self._call_number}"
        self._ranks.publish(f"{key}/{self._ranks.rank}", count)
        complaint = "Under FSDP, each has to call site.finish"
        return not count or all(int(other) == count for other in self._ranks.wait_for_all(key, complaint))

    def is_aborted(self) -> bool:
        """Return whether the current call is aborted. Ranks that ask in step get the same answer.

        A rank that stopped a step before the others would leave them waiting for its gradients. So rank 0
        announces an abort for its next check, and the step in between carries the others past that moment.
        """
        is_told = self._aborted_call == self._call_number
        if self._ranks is None:
            return is_told
        self._checks += 1
        key = f"abort/{self._call_number}"
        if self._aborted_from_check is None:
            if is_told:
                self._aborted_from_check = self._checks + 1
                self._ranks.publish(key, self._aborted_from_check)
            elif not self.is_first:
                self._aborted_from_check = self._ranks.look_up(key)
        return self._aborted_from_check is not None and self._checks >= self._aborted_from_check

    def close(self) -> None:
        if self._ranks:
            self._ranks.leave()
            self._ranks = None

    def _listen(self, channel: Channel) -> None:
        calls = 0
        while (content := channel.receive()) is not None:
            if _is_abort(content):
                self._aborted_call = calls
            else:
                calls += 1
                self._calls.put(content)
            # Otherwise the model's memory would be held until the next call.
            del content
        print("The site has gone, so this script ends", file=sys.stderr, flush=True)
        os._exit(1)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        # Standard error reaches the terminal late, so a traceback that came first would land on the prompt.
        debugging.post_mortem(error)
        if not has_quit():
            self._earlier_hook(kind, error, frames)
        failure = {
            "message": describe_exception(error),
            "exception_type": kind.__name__,
            "traceback": users_traceback(error),
        }
        self._fail(failure)

    def _on_exit(self) -> None:
        """Tell that this rank exits before the loop has ended. Otherwise it would seem to have died."""
        if self._ranks:
            message = f"the script exited while it had work; {STAY_IN_LOOP}"
            self._fail({"message": message, "exception_type": "", "traceback": ""})

    def _fail(self, failure: Message) -> None:
        # A rank has only one last word.
        atexit.unregister(self._on_exit)
        if self._ranks:
            time.sleep(_CAUSE_SECONDS)
            failure["message"] = f"{self._ranks.name_of(self._ranks.rank)}: {failure['message']}"
        if self._ranks and not self.is_first:
            self._ranks.tell_failure(failure)
        else:
            self.send({"type": "failed", **failure})

    def _tell_failure(self, failure: Message) -> None:
        """Pass on what has become of another rank."""
        print(f"The group ends: {failure['message']}", file=sys.stderr, flush=True)
        self.send({"type": "failed", **failure})


def _is_abort(content: Bytes) -> bool:
    # Only a small message is unpacked here, because a model may have many thousands of tensors.
    return len(content) < 1024 and unpack(content)["type"] == "abort"


def _connect() -> Channel:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(os.environ[SOCKET_VARIABLE])
    except (KeyError, OSError):
        connection.close()
        raise RuntimeError(NO_SITE_WAITS) from None
    return Channel(connection)
