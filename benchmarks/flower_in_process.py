"""Runs flower_app.py with no engine, in Flower's own venv: flower_in_process.py RUN_CONFIG_JSON.

Nothing is sent, no process starts and nobody polls. What remains is the work of SecAgg+ itself.
"""

import copy
import json
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

import flower_app

_RUN_ID = 1


class DirectGrid:
    """The part of a Grid that the workflow uses. It calls the ClientApp, in one thread for each core."""

    def __init__(self, sites: int) -> None:
        self.run = Run.create_empty(_RUN_ID)
        first = SUPERLINK_NODE_ID + 1
        self._contexts = {node: _context(node, {}) for node in range(first, first + sites)}

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None = None) -> list[Message]:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return list(threads.map(self._reply, messages))

    def _reply(self, message: Message) -> Message:
        # The mod edits what it is given, and the workflow gives all sites the same record of settings.
        records = message.content.config_records
        own = {name: copy.deepcopy(record) for name, record in records.items()}
        message.content = RecordDict({**message.content, **own})
        return flower_app.client(message, self._contexts[message.metadata.dst_node_id])


def _context(node: int, run_config: dict[str, str]) -> Context:
    return Context(_RUN_ID, node, {}, RecordDict(), run_config)


def main(run_config: dict[str, str]) -> None:
    TaskIdentity.task_id = 1
    TaskIdentity.run_id = _RUN_ID
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    grid = DirectGrid(json.loads(run_config["workload"])["sites"])
    flower_app.server(grid, _context(SUPERLINK_NODE_ID, run_config))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
