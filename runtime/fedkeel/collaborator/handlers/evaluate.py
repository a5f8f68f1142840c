"""Scores a model."""

from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.results import to_report
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.protocol.tasks import Outcome, Report


def evaluate(site: HostedSite, attempt: Attempt) -> Done:
    learner = site.learner
    if learner._never_evaluates():
        return Done(Report(attempt.order, Outcome.UNSUPPORTED, lacks_method=True))
    result = learner.evaluate(site.whole_model(attempt), site.task_for(attempt))
    return Done(to_report(attempt.order, result, is_aborted=attempt.signals.is_aborted()))
