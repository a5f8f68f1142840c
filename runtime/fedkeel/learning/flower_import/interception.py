"""Runs a ServerApp until it starts its strategy, and reports how it was started.

Flower has three ways to start one: `Strategy.start` of the Message API, a `server_fn`, and a DefaultWorkflow.
Each is replaced for the rest of the process's life.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from flwr.app import Context, RecordDict
from flwr.common import parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.server.server import Server, init_defaults
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid, ServerApp, server_app
from flwr.serverapp.strategy import Strategy
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedkeel.learning.flower_import import CannotImport
from fedkeel.learning.flower_import.app_folder import AppFolder
from fedkeel.tensors.dtypes import Model

FLOWERS_DEFAULT_NODES = 2
_MAX_POLLS = 10
_BASE_START = inspect.signature(Strategy.start)


@dataclass(frozen=True)
class Start:
    """A strategy, and the arguments with which the ServerApp started it."""

    strategy: Any
    model: Model
    """This is empty if the strategy would have asked a client for the first model."""
    rounds: int
    timeout_seconds: float | None = None
    train_config: dict[str, Any] = field(default_factory=dict)
    evaluate_config: dict[str, Any] = field(default_factory=dict)
    evaluate_fn: object = None
    helpers: tuple[object, ...] = ()
    """The older API's objects that run the strategy: a server and its client manager, or workflows."""
    has_counted_nodes: bool = False


OnStart = Callable[[Start], NoReturn]


class IdleGrid(Grid):
    """A Grid whose nodes can be counted, but take no message."""

    def __init__(self, nodes: int) -> None:
        self.polls = 0
        self._nodes = nodes
        self._run = Run.create_empty(1)
        # Flower makes no Message until these are set.
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def get_node_ids(self) -> Iterable[int]:
        self.polls += 1
        if self.polls > _MAX_POLLS:
            raise CannotImport(
                f"the ServerApp waits for more than {self._nodes} nodes; give their number in "
                'pyproject.toml, under [tool.flwr.federations], as default = "local" and '
                "local.options.num-supernodes = N"
            )
        return list(range(1, self._nodes + 1))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotImport(
            "the ServerApp sends messages of its own instead of starting a strategy, and a manifest cannot "
            "express that; see docs/workflows.md for statistics, trees and a workflow of your own"
        )

    create_message = push_messages = pull_messages = send_and_receive = _refuse


def run_until_start(server: ServerApp, app: AppFolder, on_start: OnStart) -> NoReturn:
    """Run the app, and call `on_start` in place of its strategy. Raise CannotImport if it starts none."""
    grid = IdleGrid(app.supernodes or FLOWERS_DEFAULT_NODES)
    _intercept_message_api(grid, on_start)
    _intercept_older_api(on_start)
    server(grid, Context(1, 1, node_config={}, state=RecordDict(), run_config=dict(app.run_config)))
    raise CannotImport(
        f"{app.server_app} returned without starting a strategy; have it call strategy.start, "
        "or write a manifest by hand, as docs/flower.md describes"
    )


def _intercept_message_api(grid: IdleGrid, on_start: OnStart) -> None:
    def intercept(strategy_class: type[Any]) -> None:
        own_start = vars(strategy_class).get("start")
        # A `start` with other arguments than Flower's runs, because it may call Flower's in the end.
        if own_start is None or not {"initial_arrays", "num_rounds"} <= set(_parameters(own_start)):
            return

        def start(strategy: Strategy, /, *args: Any, **kwargs: Any) -> NoReturn:
            given = _arguments(own_start, strategy, *args, **kwargs)
            on_start(
                Start(
                    strategy,
                    model={name: array.numpy() for name, array in given["initial_arrays"].items()},
                    rounds=given["num_rounds"],
                    timeout_seconds=given["timeout"],
                    train_config=dict(given["train_config"] or {}),
                    evaluate_config=dict(given["evaluate_config"] or {}),
                    evaluate_fn=given["evaluate_fn"],
                    has_counted_nodes=grid.polls > 0,
                )
            )

        start.__wrapped__ = own_start  # type: ignore[attr-defined]
        strategy_class.start = start

    for strategy_class in _family(Strategy):
        intercept(strategy_class)
    # The app may yet define or import a strategy, inside its main function.
    Strategy.__init_subclass__ = classmethod(intercept)  # type: ignore[method-assign, assignment]


def _parameters(function: Callable[..., Any]) -> Iterable[str]:
    return inspect.signature(function).parameters


def _arguments(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call to a `start` by name. Flower's defaults fill in the rest."""
    call = inspect.signature(start).bind(*args, **kwargs)
    call.apply_defaults()
    defaults = {name: parameter.default for name, parameter in _BASE_START.parameters.items()}
    return defaults | call.arguments | call.kwargs


def _family(base: type) -> set[type]:
    return {base}.union(*map(_family, base.__subclasses__()))


def _intercept_older_api(on_start: OnStart) -> None:
    def start_grid(*, grid: Grid, **components: Any) -> NoReturn:
        server: Server
        server, config = init_defaults(**components)
        on_start(_older_start(server.strategy, config, server, server.client_manager()))

    def run_workflow(workflow: DefaultWorkflow, grid: Grid, context: Any) -> NoReturn:
        helpers = (context.client_manager, workflow.fit_workflow, workflow.evaluate_workflow)
        on_start(_older_start(context.strategy, context.config, *helpers))

    server_app.start_grid = start_grid  # type: ignore[attr-defined]
    DefaultWorkflow.__call__ = run_workflow  # type: ignore[method-assign, assignment]


def _older_start(strategy: Any, config: Any, *helpers: object) -> Start:
    parameters = strategy.initialize_parameters(client_manager=SimpleClientManager())
    arrays = parameters_to_ndarrays(parameters) if parameters else []
    model = {f"{place:05d}": array for place, array in enumerate(arrays)}
    return Start(strategy, model, config.num_rounds, config.round_timeout, helpers=helpers)
