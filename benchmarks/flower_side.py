"""A workload on Flower, in Flower's own venv: flower_side.py server|client ADDRESS FOLDER WORKLOAD_JSON."""

import json
import sys
import time
from pathlib import Path

import flwr
import numpy as np
from flwr.compat.client.app import start_client

from workload import MODELS, Workload


class PlusOne(flwr.client.NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        return [tensor + 1 for tensor in parameters], 1, {}


class TimedFedAvg(flwr.server.strategy.FedAvg):
    def __init__(self, workload: Workload) -> None:
        super().__init__(
            fraction_evaluate=0,
            min_fit_clients=workload.sites,
            min_available_clients=workload.sites,
            accept_failures=False,
            initial_parameters=flwr.common.ndarrays_to_parameters(list(workload.initial_model().values())),
        )
        self._rounds = workload.rounds
        self.round_ends: list[float] = []

    def aggregate_fit(self, round: int, *arguments: object) -> tuple:
        parameters, metrics = super().aggregate_fit(round, *arguments)
        self.round_ends.append(time.monotonic())
        if round == self._rounds:
            self.final = parameters
        return parameters, metrics


def main(role: str, address: str, folder: Path, workload: Workload) -> None:
    authority, certificate, key = ((folder / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key"))
    if role == "client":
        start_client(server_address=address, client=PlusOne().to_client(), root_certificates=authority)
        return
    strategy = TimedFedAvg(workload)
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=workload.rounds),
        strategy=strategy,
        certificates=(authority, certificate, key),
    )
    # Taken now, so that the check's memory is not held against Flower.
    status = Path("/proc/self/status").read_text()
    final = flwr.common.parameters_to_ndarrays(strategy.final)
    workload.check(dict(zip(MODELS[workload.model], final, strict=True)))
    (folder / "result.json").write_text(json.dumps([np.diff(strategy.round_ends).tolist(), status]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Workload(**json.loads(sys.argv[4])))
