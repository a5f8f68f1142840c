"""Holds the progress of a stopped Trainer, and converts it to and from JSON."""

import base64
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from fedkeel.storage.state_files import read_state, write_state
from fedkeel.storage.tensor_files import read_tensors, write_tensors
from fedkeel.tensors.dtypes import Model

T = TypeVar("T")

_BYTE_ORDER_MARK = "\ufeff"
_TEMPORARY_FILE_NAME = "its content"
"""Errors quote the file's name, so it is chosen to read well in a sentence about the checkpoint."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    """Everything that a Trainer needs to go on from where it stopped.

    `epoch` and `batch` name the next batch to run. `step` counts the batches that have run.
    """

    epochs: int | None
    steps_per_epoch: int | None
    batch_size: int | None
    steps: int | None = None
    client_config: dict[str, Any] = field(default_factory=dict)
    epoch: int
    batch: int
    step: int = 0
    model: Model
    state: dict[str, Any] = field(default_factory=dict)
    """What one step passes to the next besides the model, such as the optimizer's state."""
    _random: dict[str, Any] = field(default_factory=dict, repr=False)

    def to_json(self) -> str:
        """Return the checkpoint as JSON.

        It embeds two safetensors files in base64: one for the model, and one for the state together with
        the state of the random generators.
        """
        order = ("order", json.dumps(list(self.model)))
        rest = {"state": self.state, "random": self._random}
        return json.dumps(
            {
                "epochs": self.epochs,
                "stepsPerEpoch": self.steps_per_epoch,
                "batchSize": self.batch_size,
                "steps": self.steps,
                "clientConfig": self.client_config,
                "epoch": self.epoch,
                "batch": self.batch,
                "step": self.step,
                "currentModelBase64": _to_base64(lambda path: write_tensors(path, self.model, order)),
                "stateBase64": _to_base64(lambda path: write_state(path, rest)),
            },
            default=_plain_number,
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. Raise ValueError if the text is not a whole checkpoint."""
        try:
            if isinstance(text, str):
                text = text.removeprefix(_BYTE_ORDER_MARK)
            fields = json.loads(text)
            tensors, labels = _from_base64(fields["currentModelBase64"], read_tensors)
            rest = _from_base64(fields["stateBase64"], read_state) if "stateBase64" in fields else {}
            order = json.loads(labels["order"]) if "order" in labels else sorted(tensors)
            return cls(
                epochs=_count(fields, "epochs"),
                steps_per_epoch=_count(fields, "stepsPerEpoch"),
                batch_size=_count(fields, "batchSize"),
                steps=_count(fields, "steps"),
                client_config=dict(fields.get("clientConfig") or {}),
                epoch=_count(fields, "epoch") or 0,
                batch=_count(fields, "batch") or 0,
                step=_count(fields, "step") or 0,
                model={name: tensors[name] for name in order},
                state=rest.get("state", {}),
                _random=rest.get("random", {}),
            )
        except KeyError as error:
            raise ValueError(f"this is not a whole checkpoint: it lacks {error}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"this is not a whole checkpoint: {error}") from None


def _plain_number(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"client_config holds a {type(value).__name__}; keep only JSON values in it")


def _count(fields: dict[str, Any], name: str) -> int | None:
    value = fields.get(name)
    if value is None or (isinstance(value, int) and value >= 0):
        return value
    raise ValueError(f"{name} is {value!r:.40}, not a count")


def _to_base64(write: Callable[[Path], None]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, _TEMPORARY_FILE_NAME)
        write(path)
        return base64.b64encode(path.read_bytes()).decode()


def _from_base64(text: str, read: Callable[[Path], T]) -> T:
    """Decode into a temporary file and read that, because safetensors reads bfloat16 only from a file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, _TEMPORARY_FILE_NAME)
        path.write_bytes(base64.b64decode(text))
        return read(path)
