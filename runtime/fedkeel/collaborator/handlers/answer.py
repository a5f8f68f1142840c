"""Answers a workflow's question with sums."""

from fedkeel.collaborator.filters import Upload, pass_filters
from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.results import to_report, to_sums
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.tensors.layout import Section
from fedkeel.tensors.questions import unpack_question


def answer(site: HostedSite, attempt: Attempt) -> Done:
    # Refuse a question that the settings do not announce. An external site may have agreed to those settings
    # only because they ask no questions.
    if not site.settings.questions:
        raise PolicyRefusal("the federation's settings do not provide for questions")
    order = attempt.order
    result = site.learner.answer(unpack_question(attempt.received), site.task_for(attempt))
    report = to_report(order, result, is_aborted=attempt.signals.is_aborted())
    if not report.has_tensors:
        return Done(report)
    upload = pass_filters(site, Upload(report, {Section.SUMS: to_sums(result.sums)}, attempt.received))
    if result.state is not None:
        site.state.save("rounds", order.round, result.state, order.state_round)
    return upload.done()
