"""A training loop for any framework, which can stop and later resume with the same result.

It is modelled on syft.js's PlanTrainer. To resume in mid-epoch, it replays the epoch:

1. It restores the random generators to the epoch's start, so that the loader shuffles as it did.
2. It skips the batches that are done.
3. It restores the generators to where they were just before the next batch was fetched.

That is not enough for every loader. So the next batch is compared with a fingerprint taken at the stop.
"""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from fedkeel import notices, randomness
from fedkeel.api import Task
from fedkeel.learning.checkpoint import Checkpoint
from fedkeel.learning.fingerprints import fingerprint
from fedkeel.learning.steps import Input, Output, assign, select
from fedkeel.scalars import as_number
from fedkeel.tensors.dtypes import Model

__all__ = ["Checkpoint", "Event", "Input", "Output", "Trainer"]

_EventName = Literal["start", "epochStart", "batchStart", "batchEnd", "epochEnd", "stop", "end"]
_Batch = tuple[Any, Any]
"""The data and the target."""


@dataclass(frozen=True)
class Event:
    """What a handler that was registered with `Trainer.on` receives."""

    name: _EventName
    epoch: int
    batch: int
    loss: float | None = None
    """Only batchEnd has the loss and the metrics."""
    metrics: dict[str, float] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    """Only stop has a checkpoint."""


class _ReplayMismatch(Exception):
    """After resuming, the loader gave another batch than the one at which training had stopped."""


class Trainer:
    """Calls `step` once per batch. `model`, `state`, `epoch` and `batch` say where it stands.

    Args:
        step: Takes what `inputs` lists, and returns what `outputs` lists.
        model: Name -> array. It is copied.
        data: An array, which is cut into whole batches of `batch_size`; or a loader, iterated once per epoch.
        target: An array that is cut like `data`.
        epochs: Default: 1, or as many as `steps` takes.
        steps: A cap on the batches in all.
        state: What steps hand on besides the model, such as an optimizer's moments: arrays and JSON values.
        generators: numpy or torch `Generator`s that the steps or the loader draw from. Global ones are found.
        checkpoint: Its values replace these, and the trainer begins stopped.
    """

    model: dict[str, Any]
    state: dict[str, Any]
    epoch: int
    batch: int

    def __init__(
        self,
        step: Callable[..., Any],
        *,
        inputs: Sequence[Input],
        outputs: Sequence[Output],
        data: Any,
        target: Any = None,
        model: Mapping[str, Any] | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        client_config: Mapping[str, Any] | None = None,
        state: Mapping[str, Any] | None = None,
        generators: Sequence[Any] = (),
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._function = step
        self._inputs = inputs
        self._outputs = outputs
        self._data = data
        self._target = target
        self._generators = generators
        self._epochs = 1 if epochs is None and steps is None else epochs
        self._steps_per_epoch = steps_per_epoch
        self._steps = steps
        self._batch_size = batch_size
        self._client_config = dict(client_config or {})
        self.model = copy.deepcopy(dict(model or {}))
        self.state = copy.deepcopy(dict(state or {}))
        self.epoch = 0
        self.batch = 0
        self._step = 0
        self._phase: Literal["new", "running", "stopped", "ended"] = "new"
        self._handlers: dict[str, list[Callable[[Event], object]]] = {n: [] for n in get_args(_EventName)}
        self._stop_wanted = False
        self._task = Task()
        self._random: dict[str, Any] = {}
        """What a replay needs. `epoch` holds the generators' state at the epoch's start, and `batch` their
        state before the latest batch was fetched. `next` is the fingerprint of the batch at a stop."""
        self._can_start_again = False
        """Whether a failed replay starts the round again. Otherwise it only gives a warning."""
        if checkpoint:
            self._load(checkpoint)
        self._check_counts()
        self._check_model()
        self._check_data()

    @property
    def stopped(self) -> bool:
        return self._phase == "stopped"

    def on(self, name: _EventName, handler: Callable[[Event], object]) -> None:
        """Have `handler` called at every event of this name."""
        if name not in self._handlers:
            raise ValueError(f"there is no event {name!r}; use one of {', '.join(self._handlers)}")
        self._handlers[name].append(handler)

    def start(self) -> Checkpoint | None:
        """Train. Return a checkpoint if stopped, or None at the end."""
        if self._phase != "new":
            raise RuntimeError(
                f"this Trainer is {self._phase}; call resume() if it is stopped, or make another"
            )
        has_ended = self._train()
        return None if has_ended else self._announce_stop()

    def stop(self) -> None:
        """Stop just after the next epochStart or batchStart. A handler or another thread may call this."""
        self._stop_wanted = True

    def resume(self) -> Checkpoint | None:
        """Train from the next batch on, and return what `start` does. Do nothing unless stopped."""
        if not self.stopped:
            return None
        has_ended = self._train()
        return None if has_ended else self._announce_stop()

    def run(self, task: Task) -> bool:
        """Train as part of a learner's task, and return whether the end was reached.

        It stops when the task is aborted. If that is because the site is stopping, it saves a checkpoint,
        from which the site's replacement goes on.
        """
        if self._phase not in ("new", "stopped"):
            raise RuntimeError(f"this Trainer is {self._phase}; make one for each task")
        self._task = task
        checkpoints = task._checkpoints
        text = checkpoints.begin_loop() if checkpoints else None
        has_ended = self._resume_from(text) if text else self._train()
        if not has_ended and self._handlers["stop"]:
            self._announce_stop()
        # A checkpoint is saved even if the end was reached, because an interrupted task's result is not sent.
        if checkpoints and task.aborted:
            try:
                checkpoints.keep(lambda: self._checkpoint().to_json())
            except Exception as error:
                print(f"No checkpoint is saved, so round {task.round} will start again: {error}")
        return has_ended

    def snapshot(self) -> tuple[Model, dict[str, Any]]:
        """Return the model and the state, for a checkpoint.

        Override this and `restore` if a framework's own objects hold them.
        """
        return {name: np.asarray(tensor) for name, tensor in self.model.items()}, self.state

    def restore(self, model: Model, state: dict[str, Any]) -> None:
        """Take back the model and the state that `snapshot` returned."""
        self.model = model
        self.state = state

    def _resume_from(self, text: str) -> bool:
        """Train from a saved checkpoint, or else from the start. Return whether the end was reached."""
        start = self._checkpoint()
        number = self._task.round
        try:
            found = Checkpoint.from_json(text)
            if len(found._random["epoch"]["generators"]) != len(self._generators):
                raise ValueError("it has another number of generators")
            self._load(found)
        except (ValueError, KeyError, RuntimeError) as error:
            reason = f"its checkpoint cannot be used ({error})"
        else:
            print(f"Resuming round {number} at epoch {self.epoch}, batch {self.batch}")
            self._can_start_again = True
            try:
                return self._train()
            except _ReplayMismatch:
                reason = "the loader does not give the same batches again"
        print(f"Starting round {number} again: {reason}")
        self._load(start)
        return self._train()

    def _train(self) -> bool:
        """Train until the end or a stop. Return whether the end was reached."""
        self._phase = "running"
        self._emit("start")
        while not self._has_no_step_left():
            self._emit("epochStart")
            if self._stop_wanted:
                return self._halt()
            for batch in self._batches():
                self._check_replay(batch)
                self._emit("batchStart")
                # An abort takes effect only here, where there is a batch to check the replay against, and
                # only if the generators' state from before that batch is known.
                if "batch" in self._random and (self._stop_wanted or self._task.aborted):
                    self._random["next"] = fingerprint(batch)
                    return self._halt()
                self._take_step(batch)
                self.batch += 1
                self._step += 1
            self._check_replay(None)
            self._emit("epochEnd")
            was_empty = not self.batch
            self._random = {}
            self.epoch += 1
            self.batch = 0
            if was_empty and self._epochs is None:
                break
        self._phase = "ended"
        self._emit("end")
        return True

    def _check_replay(self, batch: _Batch | None) -> None:
        """Check that the first batch after resuming is the one at the stop. None means the epoch's end."""
        if "next" not in self._random:
            return
        expected = self._random.pop("next")
        if expected == fingerprint(batch):
            return
        if self._can_start_again:
            raise _ReplayMismatch
        warnings.warn(
            "the loader does not give the same batches again, so resuming is not exact", stacklevel=2
        )

    def _batches(self) -> Iterator[_Batch]:
        """Yield the batches of this epoch that have not run yet."""
        if "epoch" in self._random:
            randomness.restore(self._random["epoch"], self._generators)
        self._random["epoch"] = randomness.capture(self._generators)
        batches = itertools.islice(self._read_data(), self._steps_per_epoch)
        if self.batch:
            # This reads and drops the batches that are done.
            next(itertools.islice(batches, self.batch - 1, None), None)
            if "batch" in self._random:
                randomness.restore(self._random["batch"], self._generators)
        while self._step != self._steps:
            if self._may_stop_at_next_batch():
                self._random["batch"] = randomness.capture(self._generators)
            else:
                self._random.pop("batch", None)
            batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _may_stop_at_next_batch(self) -> bool:
        """Whether to record what a stop would need. A handler may call `stop` once the batch is fetched."""
        return True

    def _read_data(self) -> Iterator[_Batch]:
        """Return one pass over the data: a loader's batches, or the arrays cut into whole batches."""
        size = self._batch_size
        if not size or not hasattr(self._data, "shape"):
            return ((batch, None) for batch in self._data)
        starts = range(0, len(self._data) - size + 1, size)
        return (self._cut_batch(slice(start, start + size)) for start in starts)

    def _cut_batch(self, rows: slice) -> _Batch:
        if self._target is None:
            return self._data[rows], None
        return self._data[rows], self._target[rows]

    def _take_step(self, batch: _Batch) -> None:
        sources = {
            "data": batch[0],
            "target": batch[1],
            "batchSize": self._batch_size,
            "clientConfigParam": self._client_config,
            "modelParam": self.model,
            "state": self.state,
        }
        returned = self._function(*(select(wanted, sources) for wanted in self._inputs))
        values = _as_sequence(returned)
        if len(values) != len(self._outputs):
            raise ValueError(
                f"the step returned {len(values)} values, and outputs lists {len(self._outputs)}"
            )
        loss = None
        metrics = {}
        for place, value in zip(self._outputs, values, strict=True):
            if place.type == "loss":
                loss = float(value)
            elif place.type == "metric":
                number = as_number(value)
                if number is None:
                    notices.give(
                        f"The step's metric {place.name!r} is left out where it is not a single number"
                    )
                else:
                    metrics[str(place.name)] = number
            elif place.type == "modelParam":
                assign(self.model, place, value)
            else:
                assign(self.state, place, value)
        self._emit("batchEnd", loss=loss, metrics=metrics)

    def _halt(self) -> bool:
        """Mark the trainer as stopped. Return False, which is what `_train` returns for a stop."""
        self._phase = "stopped"
        self._stop_wanted = False
        return False

    def _announce_stop(self) -> Checkpoint:
        checkpoint = self._checkpoint()
        self._emit("stop", checkpoint=checkpoint)
        return checkpoint

    def _checkpoint(self) -> Checkpoint:
        self._random.setdefault("epoch", randomness.capture(self._generators))
        model, state = copy.deepcopy(self.snapshot())
        return Checkpoint(
            epochs=self._epochs,
            steps_per_epoch=self._steps_per_epoch,
            batch_size=self._batch_size,
            steps=self._steps,
            client_config=copy.deepcopy(self._client_config),
            epoch=self.epoch,
            batch=self.batch,
            step=self._step,
            model=model,
            state=state,
            _random=dict(self._random),
        )

    def _load(self, found: Checkpoint) -> None:
        self._epochs = 1 if found.epochs is None and found.steps is None else found.epochs
        self._steps_per_epoch = found.steps_per_epoch
        self._steps = found.steps
        self._batch_size = found.batch_size
        self._client_config = copy.deepcopy(found.client_config)
        self.epoch = found.epoch
        self.batch = found.batch
        self._step = found.step
        self._random = dict(found._random)
        self._phase = "stopped"
        model, state = copy.deepcopy((found.model, found.state))
        self.restore(model, state)
        if self._has_no_step_left() and "epoch" in self._random:
            randomness.restore(self._random["epoch"], self._generators)

    def _has_no_step_left(self) -> bool:
        has_run_all_epochs = self._epochs is not None and self.epoch >= self._epochs
        return has_run_all_epochs or self._step == self._steps

    def _emit(self, name: _EventName, **details: Any) -> None:
        for handler in self._handlers[name]:
            handler(Event(name, self.epoch, self.batch, **details))

    def _check_counts(self) -> None:
        counts = {
            "epochs": self._epochs,
            "steps": self._steps,
            "steps_per_epoch": self._steps_per_epoch,
            "batch_size": self._batch_size,
        }
        for name, value in counts.items():
            if value is not None and not (isinstance(value, int | np.integer) and value >= 1):
                raise ValueError(f"{name} is {value!r}; give a whole number, 1 or more")

    def _check_model(self) -> None:
        if type(self).snapshot is not Trainer.snapshot:
            return
        for name, tensor in self.model.items():
            if not isinstance(tensor, np.ndarray | np.generic):
                raise TypeError(
                    f"tensor {name!r} is a {type(tensor).__name__}, and a checkpoint would bring it back as "
                    "numpy's; give numpy arrays, or override snapshot and restore"
                )

    def _check_data(self) -> None:
        if isinstance(self._data, Iterator):
            raise TypeError("an iterator would be empty after one pass; give a loader or a list of batches")
        if not hasattr(self._data, "shape"):
            if self._target is not None:
                raise ValueError("target goes with an array; a loader's batch is data 0, data 1, ...")
        elif not self._batch_size or self._batch_size > len(self._data):
            raise ValueError(
                f"batch_size is {self._batch_size}; give 1 to {len(self._data)}, the data's length"
            )
        elif self._target is not None and len(self._target) != len(self._data):
            raise ValueError(f"data has {len(self._data)} rows, and target has {len(self._target)}")


def _as_sequence(returned: Any) -> Sequence[Any]:
    """Return a step's results as a sequence, whether it returned none, one or several."""
    if returned is None:
        return ()
    if isinstance(returned, tuple | list):
        return returned
    return (returned,)
