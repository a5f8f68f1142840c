"""What the handlers and the filters work with, inside the learner's process."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedkeel import randomness
from fedkeel.api import Learner, Task
from fedkeel.collaborator.building import build_learner
from fedkeel.collaborator.data_account import DataAccount
from fedkeel.collaborator.local_privacy import LocalPrivacy, PolicyRefusal
from fedkeel.collaborator.process.ipc import Build
from fedkeel.collaborator.record_privacy import RecordPrivacy
from fedkeel.collaborator.sharing import Sharing
from fedkeel.collaborator.software import code_hash, hash_on_disk, software_of
from fedkeel.collaborator.state import SiteState
from fedkeel.collaborator.tables import SiteTables
from fedkeel.protocol.tasks import Order, Software
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.layout import Section
from fedkeel.tensors.nesting import SEPARATOR, Form
from fedkeel.tensors.shared_buffer import SharedBuffer


@dataclass(frozen=True)
class Signals:
    """The functions by which a running task learns that it should stop, and says that it can resume."""

    is_aborted: Callable[[], bool]
    is_interrupted: Callable[[], bool]
    """Whether the task is aborted because the site is stopping, while its result is still wanted."""
    announce_resumable: Callable[[], None]


@dataclass(frozen=True)
class Attempt:
    """One order, with what was downloaded for it."""

    order: Order
    received: Bundle
    """The order's input. The bundle has no sections if the order has no input."""
    signals: Signals
    statistics_json: str = ""
    cohort_json: str = ""
    work: str = ""
    """Under secure aggregation, a digest of all that the result depends on. The order's CRC can be forged."""
    is_pinned: bool = False
    """Whether the site pins peers, and so may send nothing that it made for other `work`."""


class HostedSite:
    """One site's learner, its settings and its files."""

    def __init__(self, build: Build, outbox: SharedBuffer) -> None:
        self.build = build
        self.settings = build.settings
        self.outbox = outbox
        """The buffer that the running task writes its upload to."""
        self.state = SiteState(build.source.state_dir)
        budget = build.source.data_budget
        data_account = DataAccount(budget) if budget else None
        self.privacy: LocalPrivacy | None = None
        if self.settings.privacy:
            self.privacy = LocalPrivacy(self.settings.privacy, build.source.state_dir, data_account)
        self.record_privacy: RecordPrivacy | None = None
        if privacy := self.settings.record_privacy:
            self.record_privacy = RecordPrivacy(
                privacy, self.settings.own_budget, build.source.state_dir, data_account
            )
        self._built: tuple[Learner, Sharing] | None = None
        self._unreported_failure: BaseException | None = None

    @property
    def learner(self) -> Learner:
        return self.build_learner()[0]

    @property
    def sharing(self) -> Sharing:
        return self.build_learner()[1]

    @cached_property
    def tables(self) -> SiteTables:
        return SiteTables(self.learner, self.settings)

    def build_ahead(self) -> None:
        """Build the learner now. If that fails, the first task that needs the learner raises the error."""
        try:
            self.build_learner()
        except (Exception, SystemExit) as error:
            self._unreported_failure = error

    def build_learner(self) -> tuple[Learner, Sharing]:
        """Build the learner unless that has been done.

        Once a failure has been raised, the next call tries again.
        """
        if failure := self._unreported_failure:
            self._unreported_failure = None
            raise failure
        if self._built is None:
            self._require_the_pinned_code()
            learner = build_learner(self.build)
            self._built = (learner, Sharing(self.settings, learner))
            # The hash is taken now, because the files may change under a running pod.
            code_hash(self.build.source)
        return self._built

    def _require_the_pinned_code(self) -> None:
        source = self.build.source
        if source.code_hash and source.code_hash != hash_on_disk(
            source.entrypoint, source.command, source.code
        ):
            raise PolicyRefusal("the learner's code does not have the codeHash that site.yaml gives it")

    def software(self) -> Software:
        return software_of(self.learner, self.build.source) if self._built else Software()

    def close(self) -> None:
        if self._built:
            self.learner.close()

    def task_for(self, attempt: Attempt) -> Task:
        order = attempt.order
        return Task(
            round=order.round,
            learning_rate=order.learning_rate,
            seed=order.seed,
            state=self.state.load("rounds", order.state_round),
            statistics=json.loads(attempt.statistics_json or "{}"),
            _is_aborted=attempt.signals.is_aborted,
        )

    def model_for_learner(self, attempt: Attempt) -> dict[str, Any]:
        """The whole model, nested as the learner's initial model is. A script does its own nesting."""
        model = self.whole_model(attempt)
        may_be_nested = not self.build.source.command and any(SEPARATOR in name for name in model)
        if may_be_nested and self._nesting:
            return self._nesting.fill(model)
        return model

    @cached_property
    def _nesting(self) -> Form | None:
        """The form of the learner's initial model, if that is nested."""
        # A flat model may have the separator in its names too. Its learner must not notice being asked.
        generators = randomness.capture()
        try:
            initial = self.learner.initial_model()
        except Exception:
            return None
        finally:
            randomness.restore(generators)
        form = Form(initial, lambda _: np.asarray)
        return None if form.names == list(initial) else form

    def whole_model(self, attempt: Attempt) -> Model:
        """A copy of the received model, with this site's local tensors."""
        local = self.state.load("local", attempt.order.state_round) if self.settings.local_tensors else {}
        return self.sharing.whole_model(attempt.received[Section.MODEL], local)
