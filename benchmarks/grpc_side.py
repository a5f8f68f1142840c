"""The transport alone: a model's bytes to every site and back over fedkeel's own gRPC channels, with mTLS.

grpc_side.py server|client ADDRESS FOLDER WORKLOAD_JSON. One chunk is sent over and over, and none is kept.
"""

import asyncio
import json
import math
import os
import sys
import time
from pathlib import Path

import grpc
import numpy as np

from fedkeel import allocator
from fedkeel.pki.credentials import Credentials
from fedkeel.transport.channels import bind_server, open_channel
from fedkeel.transport.chunks import CHUNK_BYTES
from workload import Workload


def chunks(workload: Workload) -> list[bytes]:
    count = math.ceil(workload.nbytes / CHUNK_BYTES)
    return [os.urandom(workload.nbytes // count)] * count


async def serve(address: str, folder: Path, workload: Workload) -> None:
    model, everyone, round_ends, done = chunks(workload), asyncio.Barrier(workload.sites), [], asyncio.Event()

    async def exchange(_: object, context: grpc.aio.ServicerContext) -> None:
        for _ in range(workload.rounds):
            for chunk in model:
                await context.write(chunk)
            for chunk in model:
                if len(await context.read()) != len(chunk):
                    raise ValueError("a chunk came back with another size")
            if await everyone.wait() == 0:
                round_ends.append(time.monotonic())
        done.set()

    credentials = Credentials.read(folder)
    server, _ = bind_server(address, lambda: credentials)
    methods = {"Exchange": grpc.stream_stream_rpc_method_handler(exchange)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Floor", methods)])
    await server.start()
    await done.wait()
    await server.stop(1)
    (folder / "result.json").write_text(json.dumps([np.diff(round_ends).tolist(), ""]))


async def echo(address: str, folder: Path, workload: Workload) -> None:
    model = chunks(workload)
    async with open_channel(address, Credentials.read(folder / "client")) as channel:
        call = channel.stream_stream("/Floor/Exchange")()
        for _ in range(workload.rounds):
            for _ in model:
                await call.read()
            for chunk in model:
                await call.write(chunk)
        await call.read()


if __name__ == "__main__":
    allocator.share_one_arena()
    allocator.keep_freed(2**28)
    role = serve if sys.argv[1] == "server" else echo
    asyncio.run(role(sys.argv[2], Path(sys.argv[3]), Workload(**json.loads(sys.argv[4]))))
