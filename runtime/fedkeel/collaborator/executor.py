"""Gives each of a site's tasks to its handler. Whatever the learner does becomes a report."""

from collections.abc import Callable
from dataclasses import replace

from fedkeel import allocator, notices
from fedkeel.collaborator.failures import guarded
from fedkeel.collaborator.handlers.answer import answer
from fedkeel.collaborator.handlers.closing import save_model, submit_model
from fedkeel.collaborator.handlers.evaluate import evaluate
from fedkeel.collaborator.handlers.initialize import configure, initialize
from fedkeel.collaborator.handlers.tables import describe_table, grow_tree, survey_table
from fedkeel.collaborator.handlers.train import train
from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.process.ipc import Build, Done, Run, layout_from
from fedkeel.collaborator.site import Attempt, HostedSite, Signals
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.shared_buffer import SharedBuffer

HANDLERS: dict[Kind, Callable[[HostedSite, Attempt], Done]] = {
    Kind.CONFIGURE: configure,
    Kind.INITIALIZE: initialize,
    Kind.EVALUATE: evaluate,
    Kind.TRAIN: train,
    Kind.ANSWER: answer,
    Kind.SURVEY: survey_table,
    Kind.DESCRIBE: describe_table,
    Kind.GROW: grow_tree,
    Kind.SAVE: save_model,
    Kind.KEEP: save_model,
    Kind.SUBMIT: submit_model,
    Kind.CROSS: evaluate,
}


class Executor:
    """Runs one site's tasks, one at a time, in the learner's process."""

    def __init__(self, build: Build, inbox: SharedBuffer, outbox: SharedBuffer) -> None:
        self._inbox = inbox
        self._outbox = outbox
        self._input_bytes = 0
        self._site = HostedSite(build, inbox)
        self._handle = self._handle_plainly
        if build.masking and (settings := build.settings.secure_aggregation):
            # These import cryptography, which the learner's process of a plain run does without.
            from fedkeel.collaborator.secure.guard import MaskingGuard
            from fedkeel.collaborator.secure.promises import Promises

            promises = Promises(build, build.masking, settings)
            self._handle = MaskingGuard(self._site, promises, self._handle_plainly).handle
        self._notices: list[str] = []
        # The learner is built before the first task starts, so that no abort can interrupt a slow build.
        with notices.collected_in(self._notices):
            self._site.build_ahead()

    def run(self, request: Run, signals: Signals) -> Done:
        layout = layout_from(request.layout) if request.layout else BundleLayout({})
        if layout.nbytes and layout.nbytes != self._input_bytes:
            self._input_bytes = layout.nbytes
            # Have the allocator keep two models' worth of freed memory. Every task frees the model that it
            # was given and the one that it made, and the next task needs both again.
            allocator.keep_freed(2 * layout.nbytes)
        self._site.outbox = self._outbox if self._site.build.uses_outbox(request) else self._inbox
        received = Bundle(layout, self._inbox.view(layout.nbytes))
        attempt = Attempt(request.order, received, signals, request.statistics_json, request.cohort_json)
        with notices.collected_in(self._notices):
            done = guarded(request.order, lambda: self._handle(attempt))
        # Every report has all notices so far, because an aggregator that restarts has forgotten them.
        report = replace(done.report, notices=tuple(self._notices), software=self._site.software())
        if self._site.record_privacy:
            report = self._site.record_privacy.with_epsilon(report)
        return replace(done, report=screen(report))

    def close(self) -> None:
        self._site.close()

    def _handle_plainly(self, attempt: Attempt) -> Done:
        if attempt.order.exchange or attempt.order.kind is Kind.MASK:
            raise PolicyRefusal("the federation's settings do not provide for secure aggregation")
        if self._site.privacy:
            self._site.privacy.admit(attempt.order)
        if self._site.record_privacy:
            self._site.record_privacy.admit(attempt.order)
        return HANDLERS[attempt.order.kind](self._site, attempt)
