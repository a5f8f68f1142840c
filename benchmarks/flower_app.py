"""A workload as a Flower app with SecAgg+. flower_secure.py runs it."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import Context
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from workload import MODELS, Workload


class PlusOne(NumPyClient):
    """Returns the weights plus 1, with a weight of 1."""

    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        return [tensor + 1 for tensor in parameters], 1, {}


class TimedFedAvg(FedAvg):
    """FedAvg that records how long each round took, and keeps the newest model."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(
            fraction_evaluate=0,
            min_fit_clients=workload.sites,
            min_available_clients=workload.sites,
            accept_failures=False,
            initial_parameters=ndarrays_to_parameters(list(workload.initial_model().values())),
        )
        self._sites = workload.sites
        self.seconds: list[float] = []

    def configure_fit(self, *arguments: object, **named: object) -> list:
        # This waits for the sites to connect, which is no part of a round.
        instructions = super().configure_fit(*arguments, **named)
        self._start = time.monotonic()
        return instructions

    def aggregate_fit(self, round: int, results: list, failures: list) -> tuple:
        if len(results) != self._sites:
            raise AssertionError(f"not every site took part in round {round}: {failures}")
        parameters, metrics = super().aggregate_fit(round, results, failures)
        # SecAgg+ gives float64, which would double the next round's downloads.
        self.model = [tensor.astype(np.float32, copy=False) for tensor in parameters_to_ndarrays(parameters)]
        self.seconds.append(time.monotonic() - self._start)
        return ndarrays_to_parameters(self.model), metrics


client = ClientApp(lambda context: PlusOne().to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def serve(grid: Grid, context: Context) -> None:
    config = context.run_config
    workload = Workload(**json.loads(config["workload"]))
    strategy = TimedFedAvg(workload)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(**json.loads(config["secagg"])))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=workload.rounds), strategy))
    folder = Path(config["folder"])
    np.savez(folder / "last.npz", **dict(zip(MODELS[workload.model], strategy.model, strict=True)))
    (folder / "seconds.json").write_text(json.dumps(strategy.seconds))
