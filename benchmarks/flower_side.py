"""The workload on Flower, in Flower's own venv: flower_side.py server|client ADDRESS FOLDER ROUNDS."""

import json
import sys
import time
from pathlib import Path

import flwr
import numpy as np
import workload
from flwr.compat.client.app import start_client


class PlusOne(flwr.client.NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        return [tensor + 1 for tensor in parameters], 1, {}


class TimedFedAvg(flwr.server.strategy.FedAvg):
    def __init__(self) -> None:
        super().__init__(
            fraction_evaluate=0,
            min_fit_clients=workload.SITES,
            min_available_clients=workload.SITES,
            accept_failures=False,
            initial_parameters=flwr.common.ndarrays_to_parameters(list(workload.initial_model().values())),
        )
        self.round_ends: list[float] = []

    def aggregate_fit(self, *arguments: object) -> tuple:
        self.final, metrics = super().aggregate_fit(*arguments)
        self.round_ends.append(time.monotonic())
        return self.final, metrics


def main(role: str, address: str, folder: Path, rounds: int) -> None:
    authority, certificate, key = ((folder / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key"))
    if role == "client":
        start_client(server_address=address, client=PlusOne().to_client(), root_certificates=authority)
        return
    strategy = TimedFedAvg()
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=rounds),
        strategy=strategy,
        certificates=(authority, certificate, key),
    )
    final = flwr.common.parameters_to_ndarrays(strategy.final)
    workload.check(dict(zip(workload.shapes(), final, strict=True)), rounds)
    (folder / "seconds.json").write_text(json.dumps(np.diff(strategy.round_ends).tolist()))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
