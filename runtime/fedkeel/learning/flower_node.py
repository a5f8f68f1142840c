"""Gives Flower code the Context that a SuperNode would, and keeps `context.state` as the site's state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as StoredRecords

from fedkeel import notices
from fedkeel.api import Site

_STATE_KEY = "flower"


@dataclass(frozen=True)
class Node:
    """A site as Flower code sees it."""

    site: Site
    id: int
    config: Mapping[str, Any]
    """Both the run config and the node config, because a site receives the two already merged."""

    def context(self, state: Mapping[str, Any]) -> Context:
        """Return a new Context that holds this state of the site."""
        records = RecordDict()
        if _STATE_KEY in state:
            records = recorddict_from_proto(StoredRecords.FromString(state[_STATE_KEY].tobytes()))
        return Context(
            run_id=self.site.seed,
            node_id=self.id,
            node_config={"partition-id": self.site.index, "num-partitions": self.site.count, **self.config},
            state=records,
            run_config=dict(self.config),
        )

    @staticmethod
    def state_to_keep(context: Context, earlier: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return `context.state` as a `Result.state`. It is None for code that has never kept anything."""
        stored = recorddict_to_proto(context.state).SerializeToString()
        if not (stored or earlier):
            return None
        return {_STATE_KEY: np.frombuffer(stored, np.uint8)}

    @staticmethod
    @contextmanager
    def dropping_changes(context: Context) -> Iterator[None]:
        """Give a notice if the block, which evaluates, changes `context.state`."""
        before = recorddict_to_proto(context.state).SerializeToString()
        yield
        if recorddict_to_proto(context.state).SerializeToString() != before:
            notices.give(
                "What evaluate puts in context.state is dropped; only what training puts there is kept"
            )
