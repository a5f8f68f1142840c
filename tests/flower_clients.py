"""Flower clients as their users write them. Nothing here knows of fedkeel.

As a script, it runs them under Flower's own server and FedAvg, and saves the final model.
"""

import sys

import numpy as np
from flwr.client import ClientApp, NumPyClient, start_client
from flwr.common import ConfigRecord, Context, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg


class Regression(NumPyClient):
    def __init__(self, partition=0):
        lots = np.random.default_rng(partition)
        self.x = lots.standard_normal((20 + 15 * partition, 12), np.float32)
        self.y = self.x @ np.arange(12, dtype=np.float32) + partition

    def get_parameters(self, config):
        # More than ten, so that their order is not that of their numbers as text.
        return [np.full(1, i % 3, np.float32) for i in range(12)] + [np.zeros((), np.float32)]

    def fit(self, parameters, config):
        weights, bias = np.concatenate(parameters[:-1]), parameters[-1]
        for _ in range(3):
            errors = (self.x @ weights + bias - self.y) * 0.2 / config["server_round"] / len(self.y)
            weights, bias = weights - self.x.T @ errors, bias - errors.sum()
        return [*np.split(weights, 12), np.asarray(bias)], len(self.y), {"note": "text", "bias": float(bias)}

    def evaluate(self, parameters, config):
        errors = self.x @ np.concatenate(parameters[:-1]) + parameters[-1] - self.y
        return float(np.mean(errors**2)), len(self.y), {}


def client_fn(context: Context):
    return Regression(context.node_config["partition-id"]).to_client()


def counting_client_fn(context):
    class Counting(NumPyClient):
        def get_parameters(self, config):
            return [np.zeros(1)]

        def fit(self, parameters, config):
            record = context.state.config_records.setdefault("mine", ConfigRecord({"fits": 0}))
            record["fits"] += context.run_config["step"]
            return parameters, 1, {"fits": record["fits"]}

    return Counting().to_client()


def numbered_client_fn(cid):
    return Regression(int(cid) + 1)


def quickstart_client_fn(context: Context):
    import torch

    class Quickstart(NumPyClient):
        def __init__(self):
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

        def fit(self, parameters, config):
            self.net.load_state_dict(
                dict(zip(self.net.state_dict(), map(torch.tensor, parameters), strict=True))
            )
            self.net(torch.ones(3, 2))
            return [tensor.numpy() for tensor in self.net.state_dict().values()], 3, {}

    return Quickstart().to_client()


class FitOnly(NumPyClient):
    def fit(self, parameters, config):
        return parameters, 1, {}


app = ClientApp(client_fn)


class Saving(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        parameters, metrics = super().aggregate_fit(server_round, results, failures)
        np.save("flower.npy", np.hstack(parameters_to_ndarrays(parameters)))
        return parameters, metrics


if __name__ == "__main__":
    if len(sys.argv) > 2:
        start_client(
            server_address=sys.argv[1], client=Regression(int(sys.argv[2])).to_client(), insecure=True
        )
    else:
        everyone = dict.fromkeys(("min_fit_clients", "min_evaluate_clients", "min_available_clients"), 3)
        strategy = Saving(on_fit_config_fn=lambda number: {"server_round": number}, **everyone)
        history = start_server(server_address=sys.argv[1], config=ServerConfig(4), strategy=strategy)
        np.save("losses.npy", [loss for _, loss in history.losses_distributed])
