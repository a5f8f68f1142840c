"""A recorded training on Flower: flower_replay.py ADDRESS FOLDER RECORDING ROUNDS [SITE].

With SITE it is a client, and otherwise the server. Flower cannot send bfloat16, so such a model travels as
uint16. That gives Flower the same bytes to send as fedkeel has.
"""

import sys
from pathlib import Path

import flwr
import numpy as np
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.client.app import start_client

from replay import DTYPES, SITES, Replay, global_file, load

BFLOAT16 = DTYPES["bfloat16"]


def packed(tensor: np.ndarray) -> np.ndarray:
    return tensor.view(np.uint16) if tensor.dtype == BFLOAT16 else tensor


def unpacked(tensor: np.ndarray) -> np.ndarray:
    return tensor.view(BFLOAT16) if tensor.dtype == np.uint16 else tensor


class Replaying(flwr.client.NumPyClient):
    """Returns the site's recorded models."""

    def __init__(self, names: list[str], replay: Replay) -> None:
        self._names = names
        self._replay = replay

    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        model = dict(zip(self._names, map(unpacked, parameters), strict=True))
        return [packed(tensor) for tensor in self._replay.train(model, config["round"]).values()], 1, {}


class Bfloat16FedAvg(flwr.server.strategy.FedAvg):
    """Takes the mean of packed bfloat16 models."""

    def aggregate_fit(self, round: int, results: list, failures: list) -> tuple:
        if failures:
            return None, {}
        models = [parameters_to_ndarrays(result.parameters) for _, result in results]
        sums = (sum(unpacked(t).astype(np.float32) for t in tensors) for tensors in zip(*models, strict=True))
        return ndarrays_to_parameters([packed((total / len(models)).astype(BFLOAT16)) for total in sums]), {}


def main(address: str, folder: Path, recording: Path, rounds: int, site: int | None) -> None:
    authority, certificate, key = ((folder / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key"))
    first = load(global_file(recording, 0))
    if site is not None:
        client = Replaying(list(first), Replay(recording, rounds, site, folder / f"site-{site}"))
        start_client(server_address=address, client=client.to_client(), root_certificates=authority)
        return
    is_bfloat16 = any(tensor.dtype == BFLOAT16 for tensor in first.values())
    strategy = (Bfloat16FedAvg if is_bfloat16 else flwr.server.strategy.FedAvg)(
        fraction_evaluate=0,
        min_fit_clients=SITES,
        min_available_clients=SITES,
        accept_failures=False,
        on_fit_config_fn=lambda round: {"round": round},
        initial_parameters=ndarrays_to_parameters([packed(tensor) for tensor in first.values()]),
    )
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=rounds + 1),
        strategy=strategy,
        certificates=(authority, certificate, key),
    )


if __name__ == "__main__":
    index = int(sys.argv[5]) if sys.argv[5:] else None
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]), index)
