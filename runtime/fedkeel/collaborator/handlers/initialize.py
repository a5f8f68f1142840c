"""Builds the learner, and supplies model 0."""

from fedkeel.collaborator.filters import Upload, pass_filters
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.results import BadResult
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.protocol.tasks import Outcome, Report
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.layout import Section
from fedkeel.tensors.returned import to_arrays, to_model
from fedkeel.usercode import describe_exception


def configure(site: HostedSite, attempt: Attempt) -> Done:
    # Trees are scored without the learner's `evaluate`.
    never_evaluates = site.learner._never_evaluates() and not site.settings.trees
    return Done(Report(attempt.order, Outcome.OK), never_evaluates=never_evaluates)


def initialize(site: HostedSite, attempt: Attempt) -> Done:
    """Upload the learner's own first model. With `initialModel`, the aggregator takes only its layout."""
    offered = attempt.received[Section.MODEL]
    sections = {Section.MODEL: _first_model(site, offered)}
    buffers = set(site.learner.buffers())
    if unknown := sorted(buffers - sections[Section.MODEL].keys() - site.sharing.local_names):
        raise BadResult(f"buffers() names {unknown[0]!r}, which is not in the initial model")
    if site.settings.optimizer_state == "ContinueGlobal":
        slots = site.learner.initial_optimizer_state()
        if slots is None:
            raise BadResult(
                "optimizerState is ContinueGlobal, so the learner needs initial_optimizer_state()"
            )
        sections[Section.OPTIMIZER] = to_arrays(slots, "the initial optimizer state")
    report = Report(attempt.order, Outcome.OK, local_tensors=tuple(site.sharing.local_among(offered)))
    return pass_filters(site, Upload(report, sections, attempt.received, buffers)).done()


def _first_model(site: HostedSite, offered: Model) -> Model:
    learner = site.learner
    try:
        return to_model(learner.initial_model(), "the initial model")
    except Exception as error:
        if not offered:
            raise
        print("Model 0 is spec.initialModel. The learner has no model of its own to check it against:")
        print(describe_exception(error))
        return offered
