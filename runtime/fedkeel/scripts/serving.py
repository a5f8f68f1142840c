"""Turns a site's calls into the loop over `site.tasks()`, in the script's own thread."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from fedkeel.api import Result, Task
from fedkeel.scalars import as_number
from fedkeel.scripts import results, state
from fedkeel.scripts.link import Link
from fedkeel.scripts.messages import Message
from fedkeel.scripts.models import InitialModel, ScriptModel
from fedkeel.scripts.optimizers import OptimizerWatch, SchedulerWatch
from fedkeel.scripts.seeds import Seeds
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.trees import UnsavableState

_UNREAD_MODEL = "The script finishes tasks without reading task.model. Load that first, in every task"
_UNEQUAL_SHARDS = (
    "the result or a kept object is sharded, and only some ranks have handed in their parts; "
    "call site.finish on every rank, with the same tensors"
)


@dataclass(frozen=True, kw_only=True)
class ScriptTask(Task):
    """A task, with what a Learner's method is given beside it."""

    kind: Literal["train", "evaluate", "answer"]
    question: dict[str, Any] = field(default_factory=dict)
    """In a task of the kind `answer`, the custom workflow's question."""
    _model: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def model(self) -> dict[Any, Any]:
        """The model to train or to score, in the form of the script's initial model."""
        return self._model


@dataclass
class _Open:
    """The task that the script is working on."""

    task: ScriptTask
    received_names: list[str]
    notices: list[str] = field(default_factory=list)
    is_finished: bool = False
    summary: Message | None = None


class Serving:
    """Answers the site's calls. It hands those that are tasks to the script."""

    def __init__(
        self, link: Link, initial_model: InitialModel | None, buffers: Collection[str] | None
    ) -> None:
        self._link = link
        self._model = ScriptModel(initial_model, buffers)
        self._kept: Sequence[Any] = ()
        self._optimizers = OptimizerWatch()
        self._schedulers = SchedulerWatch(())
        self._has_begun = False
        self._open: _Open | None = None

    def tasks(self, kept: Sequence[Any]) -> Iterator[ScriptTask]:
        if self._has_begun:
            raise RuntimeError("site.tasks() has been called before; loop over it once, until it ends")
        self._has_begun = True
        self._kept = kept
        self._model.look()
        first_states = copy.deepcopy(state.to_plain(state.read_objects(kept)))
        seeds = Seeds(kept)
        self._schedulers = SchedulerWatch(kept)
        self._optimizers.watch()
        self._link.send({"type": "ready", "buffers": self._model.buffers})
        while (call := self._link.receive())["type"] != "close":
            if call["type"] == "initial_model":
                self._send_initial_model()
                continue
            # A task is two messages, and this is the first.
            own = state.from_plain(call["own"], self._model.mesh)
            state.load_objects(kept, first_states if call["kept"] is None else call["kept"], self._model.mesh)
            del call
            self._open = self._next_task(own)
            if self._open is None:
                continue
            task = self._open.task
            self._optimizers.begin(task.kind, self._open.notices)
            self._schedulers.begin()
            seeds.follow(task)
            yield task
            self._conclude()
            self._open = None
        self._link.close()

    def finish(self, result: Result) -> None:
        current = self._open
        if current is None or current.is_finished:
            raise RuntimeError("site.finish has no task to finish; call it once for each of site.tasks()")
        current.is_finished = True
        if current.task.kind != "answer" and "model" not in vars(current.task):
            current.notices.append(_UNREAD_MODEL)
        current.notices += self._schedulers.notices(current.task.kind)
        try:
            answer = self._answer_of(current, result)
            self._link.send({"type": "part", **answer})
            if not self._link.is_alone:
                current.summary = results.summary_of(answer)
        except (TensorError, UnsavableState) as error:
            self._link.send({"type": "part", "refusal": str(error)})
        # Rank 0 must not wait for the other ranks here, because the script's next line may be a barrier.
        if self._link.is_alone:
            self._link.send({"type": "done", "notices": current.notices})

    def _send_initial_model(self) -> None:
        try:
            self._link.send({"type": "done", "model": self._model.initial()})
        except TensorError as error:
            self._link.send({"type": "done", "refusal": str(error)})

    def _next_task(self, own_state: dict[str, Any]) -> _Open | None:
        """Receive a task. If its model does not fit the script's, refuse it and return None."""
        call = self._link.receive()
        given = call["given"]
        is_question = call["type"] == "answer"
        try:
            model = {} if is_question else self._model.in_own_form(given)
        except TensorError as error:
            # The model may fit other ranks, which would then wait for this one.
            if not self._link.is_alone:
                raise
            self._link.send({"type": "done", "refusal": str(error)})
            return None
        task = ScriptTask(
            **call["task"],
            kind=call["type"],
            state=own_state,
            question=given if is_question else {},
            _model=model,
            _is_aborted=self._link.is_aborted,
        )
        return _Open(task, list(given))

    def _answer_of(self, current: _Open, result: Result) -> Message:
        if not isinstance(result, Result):
            self._link.agree_on_shards(0)
            raise TensorError(f"site.finish was given a {type(result).__name__}; give it a fedkeel.Result")
        kind = current.task.kind
        # One call of finish often serves both kinds of task, so the model is ignored where it is not wanted.
        trained = result.model if kind == "train" else None
        kept = state.read_objects(self._kept) if self._kept and kind != "evaluate" else None
        if not self._link.agree_on_shards(state.count_sharded([trained, result.state, kept])):
            raise TensorError(_UNEQUAL_SHARDS)
        model = None
        if kind == "train" and (self._link.is_first or trained):
            model = self._model.flat(trained, current.received_names)
        # A site that has no examples has nothing to step on.
        if as_number(result.weight):
            self._optimizers.end()
        return {
            **results.figures_of(result),
            "model": model,
            "own": state.to_plain(result.state),
            "kept": state.to_plain(kept),
            "optimizer_state": results.with_arrays(result.optimizer_state),
            "sums": results.with_arrays(result.sums),
        }

    def _conclude(self) -> None:
        """Tell the site that the task is over, now that the script asks for the next."""
        current = self._open
        assert current
        if self._link.is_alone and current.is_finished:
            return
        if not current.is_finished:
            self._link.agree_on_shards(0)
        done: Message = {"type": "done", "notices": current.notices}
        summaries = self._link.gather(current.summary)
        if summaries and summaries[0]:
            done["metrics"], notices = results.merged(summaries)
            done["notices"] += notices
        self._link.send(done)
