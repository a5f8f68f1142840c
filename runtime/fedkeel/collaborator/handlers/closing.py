"""The tasks after the last round: saving a model on the site, and submitting the site's own best model."""

from fedkeel.collaborator.filters import Upload, pass_filters
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.status.history import GLOBAL_BEST
from fedkeel.status.result_files import BEST, LAST
from fedkeel.storage.tensor_files import write_tensors
from fedkeel.tensors.layout import Section


def save_model(site: HostedSite, attempt: Attempt) -> Done:
    """Write the received model to the site's folder, with the site's local tensors."""
    order = attempt.order
    # Avoid the learner where possible, so that an external site gets its models even if it cannot build one.
    if order.kind is Kind.KEEP and not site.settings.local_tensors:
        model = attempt.received[Section.MODEL]
    else:
        model = site.whole_model(attempt)
    source = order.input or Reference(order.round, 0)
    name = BEST if source.owner == GLOBAL_BEST else LAST
    site.state.put(name, lambda path: write_tensors(path, model, ("round", str(source.round))))
    return Done(Report(order, Outcome.OK))


def submit_model(site: HostedSite, attempt: Attempt) -> Done:
    best = site.state.load("best", attempt.order.state_round)["model"]
    upload = Upload(Report(attempt.order, Outcome.OK), {Section.MODEL: best}, attempt.received)
    return pass_filters(site, upload).done()
