"""The floor: a model's bytes to every site and back over plain TCP, with no TLS, sums or storage.

tcp_side.py server|client ADDRESS FOLDER WORKLOAD_JSON
"""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from workload import Workload


def receive(connection: socket.socket, buffer: bytearray) -> None:
    rest = memoryview(buffer)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the peer has gone")
        rest = rest[count:]


def echo(address: tuple[str, int], workload: Workload) -> None:
    buffer = bytearray(workload.nbytes)
    with socket.create_connection(address) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for _ in range(workload.rounds):
            receive(connection, buffer)
            connection.sendall(buffer)


def serve(address: tuple[str, int], folder: Path, workload: Workload) -> None:
    model = b"".join(tensor.tobytes() for tensor in workload.initial_model().values())
    buffers, round_ends = [bytearray(len(model)) for _ in range(workload.sites)], []

    def exchange(connection: socket.socket, buffer: bytearray) -> None:
        connection.sendall(model)
        receive(connection, buffer)

    with socket.create_server(address) as listener, ThreadPoolExecutor(workload.sites) as threads:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connections = [listener.accept()[0] for _ in buffers]
        for _ in range(workload.rounds):
            list(threads.map(exchange, connections, buffers))
            round_ends.append(time.monotonic())
    if any(buffer != model for buffer in buffers):
        sys.exit("other bytes came back than were sent")
    status = Path("/proc/self/status").read_text()
    (folder / "result.json").write_text(json.dumps([np.diff(round_ends).tolist(), status]))


if __name__ == "__main__":
    host, port = sys.argv[2].split(":")
    wanted = Workload(**json.loads(sys.argv[4]))
    if sys.argv[1] == "client":
        echo((host, int(port)), wanted)
    else:
        serve((host, int(port)), Path(sys.argv[3]), wanted)
