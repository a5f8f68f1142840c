"""Workload X on Flower's simulation engine, with two Ray actors. It runs in the peers' own venv.

With TUNED=1, each actor keeps its module and the loaders that it has made, and the server looks for replies
every 10 ms. Otherwise they are made for each message, as in Flower's tutorial, and it looks every 100 ms.
"""

import functools
import os
import time
from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

import simulation_task as task

client = ClientApp()
server = ServerApp()
_IS_TUNED = os.environ.get("TUNED") == "1"
_module = functools.cache(task.network) if _IS_TUNED else task.network
_loader_of = functools.cache(task.loader_of) if _IS_TUNED else task.loader_of


@client.train()
def train(message: Message, context: Context) -> Message:
    site = int(context.node_config["partition-id"])
    module = _module()
    module.load_state_dict(message.content["arrays"].to_torch_state_dict())
    task.train(module, _loader_of(site))
    metrics = MetricRecord({"num-examples": task.EXAMPLES_PER_SITE, "site": site})
    return Message(
        RecordDict({"arrays": ArrayRecord(module.state_dict()), "metrics": metrics}), reply_to=message
    )


class TimedFedAvg(FedAvg):
    """FedAvg that records which sites trained in each round, and when the round ended."""

    def __init__(self, size: task.Size) -> None:
        super().__init__(
            fraction_train=size.drawn / size.sites,
            fraction_evaluate=0,
            min_available_nodes=size.sites,
            min_train_nodes=size.drawn,
        )
        self.draws: list[list[int]] = []
        self.ends: list[float] = []

    def aggregate_train(self, round: int, replies: Iterable[Message]) -> tuple:
        replies = list(replies)
        aggregated = super().aggregate_train(round, replies)
        self.draws.append([reply.content["metrics"]["site"] for reply in replies])
        self.ends.append(time.monotonic())
        return aggregated


@server.main()
def serve(grid: Grid, context: Context) -> None:
    size = task.size_in_arguments()
    if _IS_TUNED:
        grid.pull_interval = 0.01
    strategy = TimedFedAvg(size)
    result = strategy.start(grid, ArrayRecord(task.first_network().state_dict()), num_rounds=size.rounds)
    task.write_result(strategy.draws, strategy.ends, result.arrays.to_torch_state_dict())


def main() -> None:
    torch.set_num_threads(1)
    backend = {"init_args": {"num_cpus": 2}, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, task.size_in_arguments().sites, backend_config=backend)


if __name__ == "__main__":
    # Ray sends the functions of __main__ by value with every message, which would empty their caches. Those
    # of an imported module go by name.
    import simulation_flower

    simulation_flower.main()
