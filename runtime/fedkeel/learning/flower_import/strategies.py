"""Maps Flower's strategies to `spec.aggregation`.

Flower has each strategy twice, for the Message API and for the older one. Both have the same name and the
same arithmetic, so one table serves them.
"""

import math
from typing import Any

from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp.strategy import Strategy

from fedkeel.learning.flower_import import CannotImport

_OLDER_NAMES = {
    "fraction_train": "fraction_fit",
    "min_train_nodes": "min_fit_clients",
    "min_evaluate_nodes": "min_evaluate_clients",
    "min_available_nodes": "min_available_clients",
    "num_malicious_nodes": "num_malicious_clients",
    "num_nodes_to_select": "num_clients_to_keep",
    "train_metrics_aggr_fn": "fit_metrics_aggregation_fn",
    "evaluate_metrics_aggr_fn": "evaluate_metrics_aggregation_fn",
}


def layers_of(strategy: object) -> list[Any]:
    """Return the strategy and those that it holds, outermost first."""
    layers = [strategy]
    for layer in layers:
        for held in held_by(layer):
            if not any(held is known for known in layers):
                layers.append(held)
    return layers


def held_by(strategy: object) -> list[Any]:
    """Return the strategies in this one's attributes, and in the lists, tuples and dicts among those."""
    values: list[object] = []
    for value in vars(strategy).values():
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list | tuple):
            values += value
        else:
            values.append(value)
    return [value for value in values if isinstance(value, Strategy | OlderStrategy)]


def is_flowers(thing: object) -> bool:
    """Return whether a class or a function is Flower's own."""
    return str(getattr(thing, "__module__", "")).startswith("flwr.")


def flowers_name(strategy: object) -> str:
    """Return the name of the nearest of Flower's classes. For a wholly custom strategy, that is Strategy."""
    return next(filter(is_flowers, type(strategy).__mro__)).__name__


def setting(strategy: object, name: str, default: Any = None) -> Any:
    """Return a setting by its name in the Message API, whichever API the strategy has."""
    return getattr(strategy, name, getattr(strategy, _OLDER_NAMES.get(name, name), default))


def aggregation_of(strategy: Any, notes: list[str]) -> dict[str, Any]:
    """Return the `aggregation` that does the strategy's arithmetic, with none of its settings left out."""
    match name := flowers_name(strategy):
        case "FedAvg" | "FedProx" | "FedOpt":
            return {"method": "WeightedMean"}
        case "FedAvgM":
            settings = {"learningRate": strategy.server_learning_rate, "momentum": strategy.server_momentum}
            return {"optimizer": {"name": "SGD", **settings}}
        case "FedAdagrad":
            return {"optimizer": _adaptive("Adagrad", strategy)}
        case "FedYogi":
            return {"optimizer": _adaptive("Yogi", strategy) | {"beta2": strategy.beta_2}}
        case "FedAdam":
            notes.append(_adam_note(strategy.beta_1, strategy.beta_2))
            return {
                "optimizer": _adaptive("Adam", strategy) | {"beta2": strategy.beta_2, "biasCorrection": True}
            }
        case "FedMedian":
            return {"method": "Median"}
        case "FedTrimmedAvg":
            return {"method": "TrimmedMean", "trimFraction": strategy.beta}
        case "Krum" | "MultiKrum":
            # In the older API, 0 means plain Krum, which selects one.
            selected = max(1, setting(strategy, "num_nodes_to_select"))
            return {
                "method": "Krum",
                "byzantine": setting(strategy, "num_malicious_nodes"),
                "selected": selected,
            }
    if name.startswith("FedXgb"):
        raise CannotImport(
            f"{name} joins trees that each site grew alone, and fedkeel has no such rule; "
            "its workflow BoostedTrees grows each tree from all sites' data, as docs/trees.md describes"
        )
    notes.append(
        f"{type(strategy).__name__} has no counterpart, so the manifest does not run until you choose an "
        "aggregation.method, or name a rule of your own as aggregation.entrypoint. See docs/aggregation.md."
    )
    return {"method": "Custom"}


def _adaptive(name: str, strategy: Any) -> dict[str, Any]:
    return {"name": name, "learningRate": strategy.eta, "beta1": strategy.beta_1, "tau": strategy.tau}


def _adam_note(beta1: float, beta2: float) -> str:
    def correction(step: int) -> float:
        return math.sqrt(1 - beta2**step) / (1 - beta1**step)

    return (
        "FedAdam counts one step too many when it corrects its bias, and fedkeel follows the paper. "
        f"The first step is {correction(1) / correction(2):.3g} times Flower's, and the ratio tends to 1."
    )
