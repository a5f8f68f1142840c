"""Joins the processes that torchrun has started for one site, by way of torch.distributed.

The ranks form a gloo group of their own. It needs no GPU and has no time limit, so it can wait between tasks,
and it works whether the script makes its own group before it, after it or never.
"""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed

from fedkeel import limits
from fedkeel.scripts.messages import Message
from fedkeel.tensors.dtypes import Bytes

_distributed: Any = torch.distributed
"""torch declares few of this package's names for type checkers."""
_FOREVER = timedelta(days=3650)
_COMPLAIN_EVERY = timedelta(seconds=60)
_PIECE_BYTES = 2**30
_LAST_WORD_BYTES = 32 * limits.MAX_TRACEBACK_CHARS
"""The room for a failure's message and traceback. In JSON, a character takes up to 12 bytes."""


class Ranks:
    """This process's place in the group.

    Rank 0 watches every other rank, and they watch rank 0. Each waits for a last word, which is either
    a failure or nothing. A connection that closes before it means that a rank has died.
    """

    def __init__(self, on_failure: Callable[[Message], None]) -> None:
        store, rank, size = next(_distributed.rendezvous("env://"))
        self.rank: int = rank
        self.size: int = size
        self._store = _distributed.PrefixStore("fedkeel", store)
        self._store.set(f"host/{rank}", socket.gethostname())
        self._hosts = self.wait_for_all("host", "Each has to call fedkeel.connect")
        self._group = _distributed.ProcessGroupGloo(self._store, self.rank, self.size, _FOREVER)
        self._on_failure = on_failure
        self._watched = range(1, self.size) if self.rank == 0 else range(1)
        self._watchers = [threading.Thread(target=self._watch, args=[r], daemon=True) for r in self._watched]
        for watcher in self._watchers:
            watcher.start()

    def name_of(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"

    def broadcast(self, content: Bytes | None) -> Bytes:
        """Return rank 0's bytes on every rank."""
        length = torch.tensor([0 if content is None else len(content)])
        self._group.broadcast([length]).wait()
        if content is None:
            content = np.empty(int(length), np.uint8)
        for piece in torch.from_numpy(content).split(_PIECE_BYTES):
            self._group.broadcast([piece]).wait()
        return content

    def gather(self, key: str, value: Any) -> list[Any]:
        """Return all ranks' JSON values on rank 0. The other ranks get an empty list, and do not wait."""
        self._store.set(f"{key}/{self.rank}", json.dumps(value))
        if self.rank:
            return []
        keys = [f"{key}/{rank}" for rank in range(self.size)]
        self._store.wait(keys, _FOREVER)
        values = [json.loads(self._store.get(key)) for key in keys]
        for key in keys:
            self._store.delete_key(key)
        return values

    def publish(self, key: str, number: int) -> None:
        self._store.set(key, str(number))

    def look_up(self, key: str) -> int | None:
        return int(self._store.get(key)) if self._store.check([key]) else None

    def tell_failure(self, failure: Message) -> None:
        """Pass this rank's failure to rank 0."""
        cut = {name: text[-limits.MAX_TRACEBACK_CHARS :] for name, text in failure.items()}
        self._say_last_word(json.dumps(cut).encode())

    def leave(self) -> None:
        self._say_last_word(b"")
        for watcher in self._watchers:
            watcher.join()

    def wait_for_all(self, key: str, complaint: str) -> list[str]:
        """Wait until every rank has published its value under this key, and return the values."""
        keys = [f"{key}/{rank}" for rank in range(self.size)]
        has_all = threading.Event()

        def complain() -> None:
            while not has_all.wait(_COMPLAIN_EVERY.total_seconds()):
                print(f"Waiting for the other ranks. {complaint}", file=sys.stderr)

        threading.Thread(target=complain, daemon=True).start()
        try:
            self._store.wait(keys, _FOREVER)
        finally:
            has_all.set()
        return [self._store.get(key).decode() for key in keys]

    def _say_last_word(self, word: bytes) -> None:
        padded = torch.frombuffer(bytearray(word.ljust(_LAST_WORD_BYTES)), dtype=torch.uint8)
        for rank in self._watched:
            self._group.send([padded], rank, 0).wait()

    def _watch(self, rank: int) -> None:
        padded = torch.empty(_LAST_WORD_BYTES, dtype=torch.uint8)
        try:
            self._group.recv([padded], rank, 0).wait()
        except RuntimeError:
            failure = {"message": f"{self.name_of(rank)} died", "exception_type": "", "traceback": ""}
        else:
            word = padded.numpy().tobytes().strip()
            if not word:
                return
            failure = json.loads(word)
        self._on_failure(failure)
        # The script may be deep in a computation, or waiting for the rank that has gone.
        os._exit(1)
