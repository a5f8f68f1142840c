"""What the aggregator carries from one model to the next, and commits beside each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fedkeel.aggregation.optimizers import Slots
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.flat_names import from_flat_name
from fedkeel.tensors.layout import Section
from fedkeel.tensors.stored import FileRegion, StoredTensor
from fedkeel.tensors.trees import in_memory

SERVER_STATE = "server state"
"""The name of its artefact."""


@dataclass(frozen=True)
class ServerState:
    """The state of the server optimizer, of the rule and of the download's codec.

    The optimizer's slots lie in regions. The other two are in memory.
    """

    optimizer: Mapping[str, Slots] = field(default_factory=dict)
    rule: Mapping[str, Any] = field(default_factory=dict)
    residuals: Model = field(default_factory=dict)

    def as_tree(self, site_optimizer: Mapping[str, StoredTensor]) -> dict[str, Any]:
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
    def from_tree(cls, tree: Mapping[str, Any]) -> tuple[Self, list[StoredTensor]]:
        """Return the state, and the bundle's optimizer section. The tree's arrays are StoredTensors."""
        site_optimizer = dict(tree.get("siteOptimizer", {}))
        # Format 1 has that section under another key, and with other names.
        for flat_name, tensor in tree.get("sites", {}).items():
            _, name = from_flat_name(flat_name)
            site_optimizer[name] = tensor
        section = [
            replace(tensor, info=replace(tensor.info, name=name, buffer=True, section=Section.OPTIMIZER))
            for name, tensor in site_optimizer.items()
        ]
        rule = in_memory(tree.get("rule", {}))
        residuals = in_memory(tree.get("download", {}))
        return cls(tree.get("optimizer", {}), rule, residuals), section

    @property
    def has_slots_in_files(self) -> bool:
        slots = next(iter(self.optimizer.values()), {})
        return any(isinstance(slot.region, FileRegion) for slot in slots.values())

    def with_slots_of(self, tree: Mapping[str, Any]) -> Self:
        """Return this state with the optimizer's slots read from its stored form."""
        return replace(self, optimizer=tree["optimizer"])
