"""Scores a model."""

from fedkeel.collaborator.handlers.tables import score_trees
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.results import to_report
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.protocol.tasks import Outcome, Report


def evaluate(site: HostedSite, attempt: Attempt) -> Done:
    if site.settings.trees:
        return score_trees(site, attempt)
    learner = site.learner
    # A site fetches no model if its learner did not evaluate when it was first built.
    was_not_fetched = attempt.order.input and not attempt.received.layout.sections
    if learner._never_evaluates() or was_not_fetched:
        return Done(Report(attempt.order, Outcome.UNSUPPORTED, lacks_method=True))
    if privacy := site.record_privacy:
        return Done(
            privacy.evaluate(learner, site.whole_model(attempt), site.task_for(attempt), attempt.order)
        )
    result = learner.evaluate(site.model_for_learner(attempt), site.task_for(attempt))
    return Done(to_report(attempt.order, result, is_aborted=attempt.signals.is_aborted()))
