"""Turns a site's calls into the loop over `site.tasks()`, in the script's own thread."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from fedkeel.api import Result, Task
from fedkeel.scripts import results, state
from fedkeel.scripts.link import Link
from fedkeel.scripts.messages import Message
from fedkeel.scripts.models import InitialModel, ScriptModel
from fedkeel.scripts.repeating import OptimizerWatch, Seeds
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.trees import UnsavableState

_UNREAD_MODEL = "The script finishes tasks without reading task.model. Load that first, in every task"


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
        self._has_begun = False
        self._open: _Open | None = None

    def tasks(self, kept: Sequence[Any]) -> Iterator[ScriptTask]:
        if self._has_begun:
            raise RuntimeError("site.tasks() has been called before; loop over it once, until it ends")
        self._has_begun = True
        self._kept = kept
        self._model.look()
        first_states = copy.deepcopy(state.read_objects(kept))
        seeds = Seeds()
        optimizers = OptimizerWatch()
        self._link.send({"type": "ready", "buffers": self._model.buffers})
        while (call := self._link.receive())["type"] != "close":
            try:
                if call["type"] == "initial_model":
                    self._link.send({"type": "done", "model": self._model.initial()})
                    continue
                self._open = self._opened(call)
            except TensorError as error:
                self._link.send({"type": "done", "refusal": str(error)})
                continue
            task = self._open.task
            state.load_objects(kept, first_states if call["kept"] is None else call["kept"], self._model.mesh)
            optimizers.begin(task.kind, self._open.notices)
            seeds.follow(task.kind, task.round, task.seed)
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

    def _opened(self, call: Message) -> _Open:
        given = call["given"]
        is_question = call["type"] == "answer"
        task = ScriptTask(
            **call["task"],
            kind=call["type"],
            state=state.from_plain(call["own"], self._model.mesh),
            question=given if is_question else {},
            _model={} if is_question else self._model.in_own_form(given),
            _is_aborted=self._link.is_aborted,
        )
        return _Open(task, list(given))

    def _answer_of(self, current: _Open, result: Result) -> Message:
        if not isinstance(result, Result):
            raise TensorError(f"site.finish was given a {type(result).__name__}; give it a fedkeel.Result")
        kind = current.task.kind
        model = None
        # One call of finish often serves both kinds of task, so the model is ignored where it is not wanted.
        if kind == "train" and (self._link.is_first or result.model):
            model = self._model.flat(result.model, current.received_names)
        return {
            **results.figures_of(result),
            "model": model,
            "own": state.to_plain(result.state),
            "kept": state.read_objects(self._kept) if self._kept and kind != "evaluate" else None,
            "optimizer_state": results.with_arrays(result.optimizer_state),
            "sums": results.with_arrays(result.sums),
        }

    def _conclude(self) -> None:
        """Tell the site that the task is over, now that the script asks for the next."""
        current = self._open
        assert current
        if self._link.is_alone and current.is_finished:
            return
        done: Message = {"type": "done", "notices": current.notices}
        summaries = self._link.gather(current.summary)
        if summaries and summaries[0]:
            done["metrics"], notices = results.merged(summaries)
            done["notices"] += notices
        self._link.send(done)
