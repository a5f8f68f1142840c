"""Builds the user's learner and gives it tasks. Whatever it does becomes a report."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedkeel.api import Learner, Site, Task, _NoEvaluation
from fedkeel.codec.tensor_codec import Envelope, TensorCodec
from fedkeel.collaborator import results
from fedkeel.collaborator.exchange import Build, Done, Run, SharedBuffer
from fedkeel.collaborator.outbox import Outbox
from fedkeel.collaborator.results import BadResult
from fedkeel.collaborator.state import SiteState, StateLost
from fedkeel.rounds.screening import screen
from fedkeel.rounds.tasks import Kind, Order, Outcome, Report, task_seed
from fedkeel.tensors.dtypes import Model, TensorError
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.returned import to_model
from fedkeel.tensors.trees import UnsavableState
from fedkeel.usercode import BadEntrypoint, describe_exception, resolve, users_traceback


class Executor:
    def __init__(self, build: Build, inbox: SharedBuffer, outbox: SharedBuffer) -> None:
        self._build = build
        self._inbox = inbox
        self._outbox = outbox
        self._state = SiteState(build.source.state_dir, "rounds")
        self._residuals = SiteState(build.source.state_dir, "residuals")
        self._codec = TensorCodec(build.compression.upload)
        self._learner: Learner | None = None
        # Built now, so that sites load their data side by side. The first task reports a failure.
        self._failure: BaseException | None = None
        try:
            self._learner = _build_learner(build)
        except (Exception, SystemExit) as error:
            self._failure = error

    def run(self, request: Run, is_aborted: Callable[[], bool]) -> Done:
        order = request.order
        layout = Layout.from_rows(request.layout) if request.layout else None
        if layout is None or order.kind is Kind.INITIALIZE:
            return _guarded(order, lambda: self._initialize(order, layout))
        done = _guarded(order, lambda: self._work(order, layout, self._inbox, is_aborted))
        if not (order.score_tuned and done.report.has_tensors) or is_aborted():
            return done
        scoring = replace(
            order,
            kind=Kind.EVALUATE,
            seed=task_seed(self._build.seed, order.round, self._build.source.site, Kind.EVALUATE),
            state_round=order.round if done.report.saved_state else order.state_round,
        )
        tuned = _guarded(scoring, lambda: self._work(scoring, layout, self._outbox, is_aborted))
        return replace(done, report=replace(done.report, tuned=tuned.report))

    def close(self) -> None:
        if self._learner:
            self._learner.close()

    def _built(self) -> Learner:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        if self._learner is None:
            self._learner = _build_learner(self._build)
        return self._learner

    def _initialize(self, order: Order, offered: Layout | None) -> Done:
        """With a model from `initialModel`, the learner's own gives only the order, types and shapes."""
        learner = self._built()
        try:
            model = to_model(learner.initial_model(), "the initial model")
        except Exception as error:
            if offered is None:
                raise
            print(f"initial_model() gave {describe_exception(error)}; spec.initialModel is taken unchecked")
            model = _model_in(self._inbox, offered)
        layout = results.initial_layout(model, learner.buffers())
        results.write_model(model, layout, self._outbox.view(layout.nbytes))
        return Done(Report(order, Outcome.OK), layout.rows())

    def _work(
        self, order: Order, layout: Layout, source: SharedBuffer, is_aborted: Callable[[], bool]
    ) -> Done:
        learner = self._built()
        if order.kind is Kind.EVALUATE and getattr(learner.evaluate, "__func__", None) is Learner.evaluate:
            return Done(Report(order, Outcome.UNSUPPORTED))
        task = Task(
            round=order.round,
            learning_rate=order.learning_rate,
            seed=order.seed,
            state=self._state.load(order.state_round),
            _is_aborted=is_aborted,
        )
        # Copies, because the buffer serves the next task too and the learner may change what it is given.
        model = {name: view.copy() for name, view in _model_in(source, layout).items()}
        result: Any = (learner.train if order.kind is Kind.TRAIN else learner.evaluate)(model, task)
        if result is None or is_aborted():
            message = f"{order.kind} returned None; return a fedkeel.Result"
            return Done(Report(order, Outcome.EMPTY, message=message))
        report = screen(results.to_report(order, result))
        if not report.has_tensors:
            return Done(report)
        results.write_model(to_model(result.model, "Result.model"), layout, self._outbox.view(layout.nbytes))
        deltas = self._encode(report, layout) if self._codec.is_lossy else []
        if result.state is None and not self._build.compression.keeps_site_state:
            return Done(report, deltas=tuple(deltas))
        # One round number names both files, so the learner's state is carried forward with the residuals.
        state = self._state.load(order.state_round) if result.state is None else result.state
        self._state.save(order.round, state, order.state_round)
        return Done(replace(report, saved_state=True), deltas=tuple(deltas))

    def _encode(self, report: Report, layout: Layout) -> list[Envelope]:
        order, feeds_back = report.order, self._build.compression.keeps_site_state
        owed = self._residuals.load(order.state_round) if feeds_back else {}
        outbox = Outbox(self._outbox, layout, self._build.source.site, order.round)
        deltas, residuals = outbox.add_deltas(self._codec, _model_in(self._inbox, layout), owed)
        if feeds_back:
            # An update with no weight delivers nothing, so what was owed still is.
            self._residuals.save(order.round, residuals if report.weight else owed, order.state_round)
        return deltas


def _model_in(buffer: SharedBuffer, layout: Layout) -> Model:
    return layout.views(buffer.view(layout.nbytes))


def _guarded(order: Order, work: Callable[[], Done]) -> Done:
    try:
        return work()
    except _NoEvaluation:
        report = Report(order, Outcome.UNSUPPORTED)
    except (BadResult, TensorError, UnsavableState) as error:
        report = Report(order, Outcome.REFUSED, message=str(error))
    except (BadEntrypoint, StateLost) as error:
        report = Report(order, Outcome.EXCEPTION, message=str(error))
    except (Exception, SystemExit) as error:
        message = describe_exception(error)
        report = Report(order, Outcome.EXCEPTION, message=message, traceback=users_traceback(error))
    return Done(screen(report))


def _build_learner(build: Build) -> Learner:
    source = build.source
    source.cache_dir.mkdir(parents=True, exist_ok=True)
    site = Site(
        name=source.site,
        index=build.index,
        count=build.count,
        seed=build.seed,
        config=build.config,
        cache_dir=source.cache_dir,
    )
    learner = resolve(source.entrypoint, source.code, "spec.learner.entrypoint")(site)
    if not isinstance(learner, Learner):
        raise BadEntrypoint(
            f"{source.entrypoint} returned a {type(learner).__name__}; return a fedkeel.Learner"
        )
    return learner
