"""Stands before every task of a site under secure aggregation, and lets no result out without a mask."""

from collections.abc import Callable

from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.secure.holding import KINDS_WITH_STATE, hold
from fedkeel.collaborator.secure.promises import Promises
from fedkeel.collaborator.secure.turns import sole_use_of
from fedkeel.collaborator.secure.uploading import upload
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.protocol.tasks import Kind


class MaskingGuard:
    """Decides how each task is done. `run` does a task as a site without secure aggregation would."""

    def __init__(self, site: HostedSite, promises: Promises, run: Callable[[Attempt], Done]) -> None:
        self._site = site
        self._promises = promises
        self._run = run
        self._has_trained = False

    def handle(self, attempt: Attempt) -> Done:
        # A site without pins trusts the aggregator, so it need not wait for a frozen copy of itself.
        if not self._promises.pins:
            return self._handle(attempt)
        with sole_use_of(self._site.build.source.state_dir):
            return self._handle(attempt)

    def _handle(self, attempt: Attempt) -> Done:
        order = attempt.order
        if order.kind is Kind.MASK:
            return upload(self._site, self._promises, attempt)
        if order.asks_for_an_offer:
            self._has_trained = self._has_trained or order.kind in KINDS_WITH_STATE
            return hold(self._site, self._promises, attempt, self._run)
        if order.kind.uploads and not self._may_leave_in_clear(order.kind):
            raise PolicyRefusal(f"under secureAggregation, {order} would send a result with no mask")
        return self._run(attempt)

    def _may_leave_in_clear(self, kind: Kind) -> bool:
        if kind is not Kind.INITIALIZE:
            return kind is Kind.SURVEY
        # After training, the initial model may be a view of the trained weights. Round 0 has no training.
        files = self._promises.files
        has_worked = any(step.round for step in files.held_steps() + files.pledged_steps())
        return not (self._has_trained or has_worked)
