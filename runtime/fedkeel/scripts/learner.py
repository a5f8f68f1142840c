"""The Learner that stands for a script in the learner's process."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fedkeel import limits, notices
from fedkeel.api import Learner, Result, Site, Task, _NoEvaluation
from fedkeel.pooling.parts import Part
from fedkeel.scripts.command import Command
from fedkeel.scripts.messages import Message
from fedkeel.scripts.pods.first import OtherPods
from fedkeel.scripts.pods.running import RunningOnPods
from fedkeel.scripts.running import RunningCommand
from fedkeel.tensors.dtypes import Model, TensorError
from fedkeel.usercode import BadEntrypoint, ScriptFailed

_NO_STATE: Message = {"own": {}, "kept": None}
"""A script's state has two parts: its own `Result.state`, and that of the objects that it keeps."""


class ScriptLearner(Learner):
    """Forwards each call to the user's command. After a failure, the next call starts the command again."""

    def __init__(self, words: Sequence[str], code: Path | None, site: Site, pods: int | None = None) -> None:
        self._words = words
        self._pods = pods
        self._code = code
        self._site = site
        self._running: RunningCommand | None = None
        self._is_ready = False
        """Whether the script has reached its loop over the tasks."""
        self._buffers: list[str] = []
        self._start(lambda: False)

    def initial_model(self) -> Model:
        self._start(lambda: False)
        model: Model = self._call({"type": "initial_model"}, lambda: False)["model"]
        return model

    def buffers(self) -> Collection[str]:
        return self._buffers

    def train(self, model: Model, task: Task) -> Result:
        return self._do("train", model, task)

    def evaluate(self, model: Model, task: Task) -> Result:
        return self._do("evaluate", model, task)

    def answer(self, question: dict[str, Any], task: Task) -> Result:
        return self._do("answer", question, task)

    def table(self) -> NoReturn:
        raise BadEntrypoint(
            "a script has no table for statistics or trees; "
            "for those, replace the command with entrypoint: fedkeel.learning.table:build"
        )

    def initial_optimizer_state(self) -> NoReturn:
        raise BadEntrypoint(
            "a script cannot share its optimizer's state; remove optimizerState: ContinueGlobal"
        )

    def close(self) -> None:
        if self._running and self._is_ready:
            self._running.close(limits.MAX_SCRIPT_CLOSE_SECONDS)
        elif self._running:
            self._running.kill()

    def _do(self, kind: str, given: dict[str, Any], task: Task) -> Result:
        if not self._start(lambda: task.aborted):
            return Result()
        state = _NO_STATE | task.state
        fields = ("round", "learning_rate", "seed", "optimizer_state", "statistics")
        request = {"type": kind, "given": given, "task": {name: getattr(task, name) for name in fields}}
        # The state goes ahead in a message of its own, whose memory the script can free before the task.
        assert self._running
        self._running.send({"type": "state", **state})
        answer = self._call(request, lambda: task.aborted)
        if task.aborted:
            return Result()
        if "weight" not in answer:
            if kind == "evaluate":
                raise _NoEvaluation
            raise TensorError(f"the script left a task of the kind {kind} without site.finish; call that")
        changed = {part: answer[part] for part in _NO_STATE if answer[part] is not None}
        pooled = {name: Part(of, data.tobytes()) for name, (of, data) in answer["pooled"].items()}
        return Result(
            model=answer["model"],
            weight=answer["weight"],
            metrics=answer["metrics"] | pooled,
            state=state | changed if changed else None,
            optimizer_state=answer["optimizer_state"],
            sums=answer["sums"],
        )

    def _start(self, is_aborted: Callable[[], bool]) -> bool:
        """Have the script ready for a call, and return whether it is. An abort leaves it starting."""
        if self._running is None:
            self._running = self._start_command()
            self._is_ready = False
        while not (self._is_ready or is_aborted()):
            if ready := self._receive():
                self._buffers = ready["buffers"]
                self._is_ready = True
        return self._is_ready

    def _start_command(self) -> RunningCommand:
        site = self._site
        greeting = {"type": "site", "site": vars(site) | {"cache_dir": str(site.cache_dir)}}
        if self._pods:
            return RunningOnPods(self._words, self._code, greeting, site, OtherPods.gather(self._pods))
        command = Command(self._words, site=site.name, index=site.index, count=site.count)
        return RunningCommand(command, self._code, greeting)

    def _call(self, request: Message, is_aborted: Callable[[], bool]) -> Message:
        """Send a request, and return the script's answer. That may come in parts, of which `done` is last."""
        running = self._running
        assert running
        running.send(request)
        # The script has its copy now, so the memory of this one is freed.
        request.get("given", {}).clear()
        answer: Message = {}
        has_told = False
        while answer.get("type") != "done":
            if is_aborted() and not has_told:
                running.send({"type": "abort"})
                has_told = True
            answer |= self._receive() or {}
        if is_aborted():
            return answer
        for text in answer.get("notices", ()):
            notices.give(text)
        if "refusal" in answer:
            raise TensorError(answer["refusal"])
        return answer

    def _receive(self) -> Message | None:
        assert self._running
        try:
            return self._running.receive()
        except ScriptFailed:
            self._running.kill()
            self._running = None
            raise
