"""Runs a Flower NumPyClient that is not in a ClientApp.

The client is called directly. Flower's messages could not carry a nested config or a pooled metric.
"""

from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import Context
from flwr.client import NumPyClient

from fedkeel.api import Learner, Result, Site, Task
from fedkeel.learning.flower_arrays import NAMING_ADVICE, by_position, named_like, numbered
from fedkeel.learning.flower_node import Node
from fedkeel.tensors.dtypes import Array, Model, TensorError
from fedkeel.usercode import BadEntrypoint


class ClientLearner(Learner):
    """A Learner that calls a client_fn for every task, as Flower does."""

    def __init__(self, client_fn: Callable[[Context], Any], site: Site) -> None:
        self._client_fn = client_fn
        self._site = site
        self._node = Node(site, site.index, site.config)

    def initial_model(self) -> Mapping[str, Array]:
        client = self._client(self._node.context({}))
        if type(client).get_parameters is not NumPyClient.get_parameters:
            return numbered(client.get_parameters({}))
        # The client in Flower's torch quickstart has no get_parameters. There the server builds the same
        # module and sends its state_dict, so the state_dict of the client's only module is used here.
        modules = [value for value in vars(client).values() if hasattr(value, "named_parameters")]
        modules = [module for module in modules if next(module.parameters(), None) is not None]
        if len(modules) != 1:
            raise BadEntrypoint(f"the Flower client has no get_parameters; add one, or {NAMING_ADVICE}")
        return numbered([tensor.cpu().numpy() for tensor in modules[0].state_dict().values()])

    def train(self, model: Model, task: Task) -> Result:
        context = self._node.context(task.state)
        client = self._client(context)
        if type(client).fit is NumPyClient.fit:
            raise BadEntrypoint("the Flower client has no fit; add one, or give this site tasks: [Evaluate]")
        arrays, examples, metrics = _unpack_result(client.fit(by_position(model), self._config(task)), "fit")
        return Result(
            model=named_like(model, arrays),
            weight=examples,
            metrics=metrics,
            state=self._node.state_to_keep(context, task.state),
        )

    def evaluate(self, model: Model, task: Task) -> Result:
        context = self._node.context(task.state)
        client = self._client(context)
        if type(client).evaluate is NumPyClient.evaluate:
            return super().evaluate(model, task)
        with self._node.dropping_changes(context):
            returned = client.evaluate(by_position(model), self._config(task))
        loss, examples, metrics = _unpack_result(returned, "evaluate")
        return Result(weight=examples, metrics={**metrics, "loss": loss})

    def _client(self, context: Context) -> NumPyClient:
        made = self._client_fn(context)
        # to_client() wraps a NumPyClient in a Client.
        client = getattr(made, "numpy_client", made)
        if not isinstance(client, NumPyClient):
            raise BadEntrypoint(
                f"the Flower client is a {type(made).__name__}; only a NumPyClient is supported"
            )
        return client

    def _config(self, task: Task) -> dict[str, Any]:
        config: dict[str, Any] = {**self._site.config, "server_round": task.round}
        if task.learning_rate is not None:
            config["learning_rate"] = task.learning_rate
        return config


def _unpack_result(returned: Any, method: str) -> tuple[Any, Any, Any]:
    match returned:
        case (first, examples, Mapping() as metrics):
            return first, examples, metrics
    first = "arrays" if method == "fit" else "loss"
    raise TensorError(f"{method} returned a {type(returned).__name__}; return ({first}, examples, metrics)")
