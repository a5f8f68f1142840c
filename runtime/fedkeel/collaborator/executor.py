"""Builds the user's learner and gives it tasks. Whatever it does becomes a report."""

from collections.abc import Callable
from typing import Any

from fedkeel.api import Learner, Site, Task, _NoEvaluation
from fedkeel.collaborator import results
from fedkeel.collaborator.exchange import Build, Done, Run, SharedBuffer
from fedkeel.collaborator.results import BadResult
from fedkeel.collaborator.state import SiteState, StateLost
from fedkeel.rounds.screening import screen
from fedkeel.rounds.tasks import Kind, Order, Outcome, Report
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.returned import to_model
from fedkeel.tensors.trees import UnsavableState
from fedkeel.usercode import BadEntrypoint, describe_exception, resolve, users_traceback


class Executor:
    def __init__(self, build: Build, inbox: SharedBuffer, outbox: SharedBuffer) -> None:
        self._build = build
        self._inbox = inbox
        self._outbox = outbox
        self._state = SiteState(build.source.state_dir)
        self._learner: Learner | None = None
        # Built now, so that sites load their data side by side. The first task reports a failure.
        self._failure: BaseException | None = None
        try:
            self._learner = _build_learner(build)
        except (Exception, SystemExit) as error:
            self._failure = error

    def run(self, request: Run, is_aborted: Callable[[], bool]) -> Done:
        order = request.order
        try:
            if request.layout is None:
                return self._initialize(order)
            return Done(self._work(order, Layout.from_rows(request.layout), is_aborted))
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

    def _initialize(self, order: Order) -> Done:
        learner = self._built()
        model = to_model(learner.initial_model(), "the initial model")
        layout = results.initial_layout(model, learner.buffers())
        results.write_model(model, layout, self._outbox.view(layout.nbytes))
        return Done(Report(order, Outcome.OK), layout.rows())

    def _work(self, order: Order, layout: Layout, is_aborted: Callable[[], bool]) -> Report:
        learner = self._built()
        if order.kind is Kind.EVALUATE and getattr(learner.evaluate, "__func__", None) is Learner.evaluate:
            return Report(order, Outcome.UNSUPPORTED)
        task = Task(
            round=order.round,
            learning_rate=order.learning_rate,
            seed=order.seed,
            state=self._state.load(order.state_round),
            _is_aborted=is_aborted,
        )
        # Copies, because the inbox serves the next task too and the learner may change what it is given.
        model = {name: view.copy() for name, view in layout.views(self._inbox.view(layout.nbytes)).items()}
        result: Any = (learner.train if order.kind is Kind.TRAIN else learner.evaluate)(model, task)
        if result is None or is_aborted():
            return Report(
                order, Outcome.EMPTY, message=f"{order.kind} returned None; return a fedkeel.Result"
            )
        report = screen(results.to_report(order, result))
        if report.has_tensors:
            trained = to_model(result.model, "Result.model")
            results.write_model(trained, layout, self._outbox.view(layout.nbytes))
        if report.saved_state:
            self._state.save(order.round, result.state, order.state_round)
        return report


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
