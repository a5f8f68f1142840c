"""What the aggregator carries from one model to the next, and commits beside each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from fedkeel.aggregation.optimizers import Slots
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.flat_names import from_flat_name

SERVER_STATE = "server state"
"""The name of its artefact."""


@dataclass(frozen=True)
class ServerState:
    """The state of the server optimizer, of the rule and of the download's codec."""

    optimizer: Mapping[str, Slots] = field(default_factory=dict)
    rule: Mapping[str, Any] = field(default_factory=dict)
    residuals: Model = field(default_factory=dict)

    def as_tree(self, site_optimizer: Model) -> dict[str, Any]:
        """Return the state in its stored form.

        That includes the bundle's optimizer section, so that a model's file holds only the model.
        """
        parts = {
            "optimizer": self.optimizer,
            "rule": self.rule,
            "download": self.residuals,
            "siteOptimizer": site_optimizer,
        }
        return {name: part for name, part in parts.items() if part}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> tuple[Self, Model]:
        """Return the state, and the bundle's optimizer section."""
        site_optimizer = dict(tree.get("siteOptimizer", {}))
        # Format 1 has that section under another key, and with other names.
        for flat_name, tensor in tree.get("sites", {}).items():
            _, name = from_flat_name(flat_name)
            site_optimizer[name] = tensor
        return cls(tree.get("optimizer", {}), tree.get("rule", {}), tree.get("download", {})), site_optimizer
