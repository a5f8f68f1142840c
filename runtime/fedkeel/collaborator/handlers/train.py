"""Trains a model, saves the site's state, and scores the trained model if the order asks for that."""

from dataclasses import replace

from fedkeel.api import Result, Task
from fedkeel.collaborator import results
from fedkeel.collaborator.checkpoints import Checkpoints
from fedkeel.collaborator.failures import guarded
from fedkeel.collaborator.filters import Upload, pass_filters
from fedkeel.collaborator.handlers.evaluate import evaluate
from fedkeel.collaborator.noise import warn_of_known_noise
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.protocol.tasks import Kind, Report, task_seed
from fedkeel.status.result_files import LAST
from fedkeel.storage.folder import Folder
from fedkeel.tensors.bundle import HAS_STEPPED, Bundle
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.layout import Section
from fedkeel.tensors.returned import to_model
from fedkeel.workflows.train.best import beats


def train(site: HostedSite, attempt: Attempt) -> Done:
    order = attempt.order
    signals = attempt.signals
    state_dir = site.build.source.state_dir
    if site.settings.local_tensors:
        # Delete the whole model that was saved if the run has ended before. It is no longer the run's result.
        Folder(state_dir).delete(LAST)
    checkpoints = Checkpoints(
        state_dir, order, signals.is_interrupted, signals.announce_resumable, attempt.work
    )
    result, report = _train_learner(site, attempt, _task(site, attempt, checkpoints))
    if not report.has_tensors:
        return Done(report)
    checkpoints.discard()
    warn_of_known_noise(site.learner, known_seeds=(order.seed, site.build.seed))
    sections = {
        Section.OPTIMIZER: results.optimizer_state(result, site.settings.optimizer_state),
        Section.MODEL: to_model(result.model, "Result.model"),
    }
    bound_to = attempt.work if attempt.is_pinned else ""
    upload = pass_filters(site, Upload(report, sections, attempt.received, bound_to=bound_to))
    report = upload.report
    if _save_state(site, upload, result):
        report = replace(report, saved_state=True)

    layout = attempt.received.layout
    trained = Bundle(layout, site.outbox.view(layout.nbytes))
    if order.score_tuned:
        report = replace(report, tuned=_score(site, report, replace(attempt, received=trained)))
    if site.settings.cross_site:
        _keep_if_best(site, report, trained[Section.MODEL])
    site.learner._tidy_up()
    return replace(upload, report=report).done()


def _train_learner(site: HostedSite, attempt: Attempt, task: Task) -> tuple[Result, Report]:
    if site.record_privacy:
        return site.record_privacy.train(site.learner, site.whole_model(attempt), task, attempt.order)
    result = site.learner.train(site.model_for_learner(attempt), task)
    return result, results.to_report(attempt.order, result, is_aborted=task.aborted)


def _task(site: HostedSite, attempt: Attempt, checkpoints: Checkpoints) -> Task:
    optimizer: Model | None = None
    if site.sharing.keeps_optimizer_state:
        optimizer = site.state.load("optimizer", attempt.order.state_round)
    if site.settings.optimizer_state == "ContinueGlobal":
        shared = {name: slot.copy() for name, slot in attempt.received[Section.OPTIMIZER].items()}
        has_stepped = shared.pop(HAS_STEPPED)
        optimizer = (optimizer or {}) | (shared if has_stepped else {})
    return replace(site.task_for(attempt), optimizer_state=optimizer, _checkpoints=checkpoints)


def _save_state(site: HostedSite, upload: Upload, result: Result) -> bool:
    """Save the site's state, and return whether there is any.

    All parts are saved or none, because the aggregator remembers only one round for all of them.
    """
    # crossSite and Local privacy count as state too. They keep files of their own by round, and need the
    # aggregator to remember that round.
    has_other_state = site.settings.cross_site or site.privacy
    if result.state is None and not upload.staying and not has_other_state:
        return False
    order = upload.report.order
    site.state.save("rounds", order.round, result.state, order.state_round)
    for part, content in upload.staying.items():
        site.state.save(part, order.round, content, order.state_round)
    return True


def _score(site: HostedSite, training: Report, trained: Attempt) -> Report:
    """Score the model as it will be sent. A failure here does not cost the update."""
    order = training.order
    scoring = replace(
        order,
        kind=Kind.EVALUATE,
        seed=task_seed(site.build.seed, order.round, site.build.source.site, Kind.EVALUATE),
        state_round=order.round if training.saved_state else order.state_round,
    )
    return guarded(scoring, lambda: evaluate(site, replace(trained, order=scoring))).report


def _keep_if_best(site: HostedSite, report: Report, model: Model) -> None:
    """Keep the site's own best model, which it submits for the cross-site evaluation."""
    order = report.order
    scores = report.tuned.own_values if report.tuned and report.tuned.weight else {}
    earlier = site.state.load("best", order.state_round)
    best = None
    pooled = report.tuned.pooled if report.tuned else {}
    if beats(scores, earlier.get("scores", {}), site.settings.best, pooled):
        best = {"scores": scores, "model": model}
    site.state.save("best", order.round, best, order.state_round)
