"""Gives a site's learner its tasks. Whatever the learner does becomes a report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fedkeel import allocator, notices
from fedkeel.api import Learner, Result, Task, _NoEvaluation
from fedkeel.codec.tensor_codec import Envelope, TensorCodec
from fedkeel.collaborator import results
from fedkeel.collaborator.building import build_learner
from fedkeel.collaborator.checkpoints import Checkpoints
from fedkeel.collaborator.local_privacy import Releases, Withheld
from fedkeel.collaborator.noise import warn_of_known_noise
from fedkeel.collaborator.outbox import Outbox
from fedkeel.collaborator.process.ipc import Build, Done, Run, SharedBuffer
from fedkeel.collaborator.results import BadResult
from fedkeel.collaborator.sharing import Parts
from fedkeel.collaborator.software import code_hash, software_of
from fedkeel.collaborator.state import DiskFull, SiteState, StateLost
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import WITHHELD, Kind, Order, Outcome, Report, Software, task_seed
from fedkeel.rounds.best import beats
from fedkeel.status.history import GLOBAL_BEST
from fedkeel.storage.folder import Folder
from fedkeel.storage.results import BEST, LAST
from fedkeel.storage.tensor_files import write_tensors
from fedkeel.tensors.dtypes import Model, TensorError
from fedkeel.tensors.layout import Layout, is_optimizer_state
from fedkeel.tensors.returned import to_model
from fedkeel.tensors.trees import UnsavableState
from fedkeel.usercode import BadEntrypoint, describe_exception, users_traceback


@dataclass(frozen=True)
class Signals:
    is_aborted: Callable[[], bool]
    is_interrupted: Callable[[], bool]
    """Aborted because the site is stopping, while the result is still wanted."""
    announce_resumable: Callable[[], None]


class Executor:
    def __init__(self, build: Build, inbox: SharedBuffer, outbox: SharedBuffer) -> None:
        self._build = build
        self._settings = build.settings
        self._inbox = inbox
        self._outbox = outbox if build.has_own_outbox else inbox
        self._layout: Layout | None = None
        self._state = SiteState(build.source.state_dir)
        self._codec = TensorCodec(self._settings.compression.upload)
        privacy = self._settings.privacy
        self._releases = Releases(privacy, build.source.state_dir) if privacy else None
        self._has_trained = False
        self._notices: list[str] = []
        self._ready: tuple[Learner, Parts] | None = None
        # Built before the first task starts, where no abort can reach. That task reports a failure.
        self._failure: BaseException | None = None
        try:
            with notices.collected_in(self._notices):
                self._built()
        except (Exception, SystemExit) as error:
            self._failure = error

    def run(self, request: Run, signals: Signals) -> Done:
        if request.layout:
            self._layout = Layout.from_rows(request.layout)
            # Every task frees the model that it was given and the one that it made, and the next needs both.
            allocator.keep_freed(2 * self._layout.nbytes)
        layout = self._layout if request.layout or request.has_same_layout else None
        with notices.collected_in(self._notices):
            done = _guarded(request.order, lambda: self._run(request.order, layout, signals))
        software = software_of(self._ready[0], self._build.source) if self._ready else Software()
        # Every report has them all, because an aggregator that restarts has forgotten them.
        report = replace(done.report, notices=tuple(self._notices), software=software)
        return replace(done, report=screen(report))

    def close(self) -> None:
        if self._ready:
            self._ready[0].close()

    def _built(self) -> tuple[Learner, Parts]:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        if self._ready is None:
            learner = build_learner(self._build)
            self._ready = learner, Parts(self._settings, learner)
            # Now, because the files may change under a running pod.
            code_hash(self._build.source.entrypoint, self._build.source.code)
        return self._ready

    def _run(self, order: Order, layout: Layout | None, signals: Signals) -> Done:
        # A learner that cannot be built must not cost an external site the run's models.
        parts = None if order.kind is Kind.KEEP and not self._settings.local_tensors else self._built()[1]
        received = _model_in(self._inbox, layout) if layout else {}
        if order.kind is Kind.TRAIN and self._settings.local_tensors:
            # The run goes on, so a whole model from an earlier end must not pass for this one's.
            Folder(self._build.source.state_dir).delete(LAST)
        if self._releases and order.state_round and not self._releases.rounds():
            notices.give(
                "The site's own count of the privacy that it has spent is lost with its state. Before the "
                "state is reset, lower maxEpsilon in site.yaml, if it has one, by what has been spent"
            )
        if self._releases and order.kind.uploads:
            self._require_private(self._releases, order)
        match order.kind:
            case Kind.INITIALIZE:
                return self._initialize(order, received)
            case Kind.EVALUATE | Kind.CROSS:
                return self._evaluate(order, received, signals)
            case Kind.TRAIN if layout:
                return self._after_training(self._train(order, layout, received, signals), layout, signals)
            case Kind.SUBMIT:
                best = self._state.load("best", order.state_round)["model"]
                return self._upload(order, best, Layout.of(best))
            case Kind.SAVE | Kind.KEEP:
                # A model that is served after the last round has the id OWNER/ROUND-CHECKSUM.
                owner, _, content_id = order.model_id.rpartition("/")
                shared = {name: tensor for name, tensor in received.items() if not is_optimizer_state(name)}
                whole = parts.whole_model(received, self._local(order)) if parts else shared
                label = "round", content_id.partition("-")[0] if owner else str(order.round)
                self._state.put(
                    BEST if owner == GLOBAL_BEST else LAST, lambda path: write_tensors(path, whole, label)
                )
        return Done(Report(order, Outcome.OK))

    def _require_private(self, releases: Releases, order: Order) -> None:
        if order.kind is Kind.TRAIN:
            releases.require_allowed(order.round)
            self._has_trained = True
        # A learner's initial model may be a view of the weights that it has trained since.
        elif order.kind is not Kind.INITIALIZE or self._has_trained or releases.rounds():
            raise Withheld(f"under Local privacy, {order} would send a model with no noise")

    def _initialize(self, order: Order, offered: Model) -> Done:
        """With a model from `initialModel`, the learner's own gives only the order, types and shapes."""
        learner, parts = self._built()
        try:
            model = to_model(learner.initial_model(), "the initial model")
        except Exception as error:
            if not offered:
                raise
            print(f"initial_model() gave {describe_exception(error)}; spec.initialModel is taken unchecked")
            model = offered
        done = self._upload(order, *parts.first_upload(model))
        return replace(done, report=replace(done.report, local_tensors=tuple(parts.local_among(offered))))

    def _upload(self, order: Order, model: Model, layout: Layout) -> Done:
        results.write_model(model, layout, self._outbox.view(layout.nbytes))
        return Done(Report(order, Outcome.OK), layout.rows())

    def _evaluate(self, order: Order, received: Model, signals: Signals) -> Done:
        learner, parts = self._built()
        if getattr(learner.evaluate, "__func__", None) is Learner.evaluate:
            return Done(Report(order, Outcome.UNSUPPORTED, is_lasting=True))
        result = learner.evaluate(parts.whole_model(received, self._local(order)), self._task(order, signals))
        return Done(_report(order, result, signals))

    def _train(self, order: Order, layout: Layout, received: Model, signals: Signals) -> Done:
        (learner, parts), mode = self._built(), self._settings.optimizer_state
        optimizer = parts.staying_optimizer_state({})
        if optimizer is not None:
            optimizer = self._state.load("optimizer", order.state_round)
        if mode == "ContinueGlobal":
            optimizer = (optimizer or {}) | parts.global_optimizer_state(received)
        checkpoints = Checkpoints(
            self._build.source.state_dir, order, signals.is_interrupted, signals.announce_resumable
        )
        task = replace(self._task(order, signals), optimizer_state=optimizer, _checkpoints=checkpoints)
        result = learner.train(parts.whole_model(received, self._local(order)), task)
        report = _report(order, result, signals)
        if not report.has_tensors:
            return Done(report)
        checkpoints.discard()
        warn_of_known_noise(learner, known_seeds=(order.seed, self._build.seed))
        slots = results.optimizer_state(result, mode)
        shared, local = parts.split(to_model(result.model, "Result.model"), slots, received)
        if self._releases:
            shared = self._releases.release(order.round, layout, shared, received)
            # A number of examples would reach the model with no noise on it.
            report = replace(report, weight=1)
        results.write_model(shared, layout, self._outbox.view(layout.nbytes))
        deltas, residuals = self._encode(report, layout)
        kept = {
            "residuals": residuals,
            "local": local or None,
            "optimizer": parts.staying_optimizer_state(slots),
        }
        return Done(replace(report, saved_state=self._save(order, result, kept)), deltas=tuple(deltas))

    def _encode(self, report: Report, layout: Layout) -> tuple[list[Envelope], Model | None]:
        if not self._codec.is_lossy:
            return [], None
        order, feeds_back = report.order, self._settings.compression.keeps_site_state
        owed = self._state.load("residuals", order.state_round) if feeds_back else {}
        outbox = Outbox(self._outbox, layout, self._build.source.site, order.round)
        deltas, residuals = outbox.add_deltas(self._codec, _model_in(self._inbox, layout), owed)
        # An update with no weight delivers nothing, so what was owed still is.
        return deltas, (residuals if report.weight else owed) if feeds_back else None

    def _save(self, order: Order, result: Result, kept: dict[str, Model | None]) -> bool:
        """One round number names all parts of the state, so they are saved together or not at all."""
        parts = {part: content for part, content in kept.items() if content is not None}
        if result.state is None and not parts and not (self._settings.cross_site or self._releases):
            return False
        for part, content in (("rounds", result.state), *parts.items()):
            self._state.save(part, order.round, content, order.state_round)
        return True

    def _after_training(self, done: Done, layout: Layout, signals: Signals) -> Done:
        report, order = done.report, done.report.order
        if not report.has_tensors or not (order.score_tuned or self._settings.cross_site):
            return done
        trained = _model_in(self._outbox, layout)
        if order.score_tuned:
            scoring = replace(
                order,
                kind=Kind.EVALUATE,
                seed=task_seed(self._build.seed, order.round, self._build.source.site, Kind.EVALUATE),
                state_round=order.round if report.saved_state else order.state_round,
            )
            report = replace(
                report, tuned=_guarded(scoring, lambda: self._evaluate(scoring, trained, signals)).report
            )
        if self._settings.cross_site:
            scores = dict(report.tuned.metrics) if report.tuned and report.tuned.weight else {}
            earlier = self._state.load("best", order.state_round)
            model = {name: tensor for name, tensor in trained.items() if not is_optimizer_state(name)}
            wins = beats(scores, earlier.get("scores", {}), self._settings.best)
            best = {"scores": scores, "model": model} if wins else None
            self._state.save("best", order.round, best, order.state_round)
        return replace(done, report=report)

    def _task(self, order: Order, signals: Signals) -> Task:
        return Task(
            round=order.round,
            learning_rate=order.learning_rate,
            seed=order.seed,
            state=self._state.load("rounds", order.state_round),
            _is_aborted=signals.is_aborted,
        )

    def _local(self, order: Order) -> Model:
        return self._state.load("local", order.state_round) if self._settings.local_tensors else {}


def _report(order: Order, result: Any, signals: Signals) -> Report:
    if signals.is_aborted():
        return Report(order, Outcome.ABORTED)
    return screen(results.to_report(order, result))


def _model_in(buffer: SharedBuffer, layout: Layout) -> Model:
    return layout.views(buffer.view(layout.nbytes))


def _guarded(order: Order, work: Callable[[], Done]) -> Done:
    try:
        return work()
    except _NoEvaluation:
        report = Report(order, Outcome.UNSUPPORTED)
    except (BadResult, TensorError, UnsavableState) as error:
        report = Report(order, Outcome.REFUSED, message=str(error))
    except Withheld as error:
        report = Report(order, Outcome.REFUSED, message=f"{WITHHELD}: {error}")
    except DiskFull as error:
        report = Report(order, Outcome.ABORTED, message=str(error))
    except (BadEntrypoint, StateLost) as error:
        report = Report(order, Outcome.EXCEPTION, message=str(error))
    except (Exception, SystemExit) as error:
        message = describe_exception(error)
        report = Report(order, Outcome.EXCEPTION, message=message, traceback=users_traceback(error))
    return Done(screen(report))
