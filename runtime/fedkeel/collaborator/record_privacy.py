"""Record privacy: a site lets out only a model that DP-SGD has made, and only once its steps are charged.

The steps are charged when they have all been taken, and before the learner returns. Training that is aborted
or killed before then costs nothing: it leaves no checkpoint, and the next task loads its own model over it.
A task that is repeated trains again, and is charged again.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import xxhash

from fedkeel import notices
from fedkeel.api import Learner, Result, Task
from fedkeel.collaborator.account import Account, BudgetSpent
from fedkeel.collaborator.building import is_torch_learner
from fedkeel.collaborator.data_account import DataAccount
from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.results import to_report
from fedkeel.collaborator.state import StateLost
from fedkeel.privacy.dp_sgd import Steps, UnfitLearner, epsilon
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.spec.privacy import Privacy
from fedkeel.spec.site_file import RequiredPrivacy
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.returned import to_model

_MAX_LOST_STEPS = 2**40
_ROUNDING = 1e-9
"""Epsilons that differ by less than this share are the same, worked out on different machines."""
_OWN_TRAINING = (
    "its train() changes the model outside TorchLearner.train, where no noise is added; pass the model and "
    "the task on to that, return its model, and put your own logic in training_step"
)


class RecordPrivacy:
    """Runs a site's learner under Record privacy.

    `own_budget` replaces the federation's limit. The limit of a `data_account` holds as well.
    """

    def __init__(
        self,
        privacy: Privacy,
        own_budget: RequiredPrivacy | None,
        folder: Path,
        data_account: DataAccount | None = None,
    ) -> None:
        self._data_account = data_account
        self._privacy = privacy
        self._budget = own_budget or privacy
        self._account = Account(folder)
        self._has_trained = False
        self._unfit: UnfitLearner | None = None

    def admit(self, order: Order) -> None:
        """Raise PolicyRefusal if the task's upload would not be covered. Call this before every task."""
        if order.kind.answers:
            raise PolicyRefusal(f"under Record privacy, {order} would send sums with no noise")
        if order.kind is Kind.INITIALIZE and self._has_trained:
            raise PolicyRefusal(
                "the learner may hold training that was never charged, so it supplies no initial model; "
                "restart the site"
            )

    def train(self, learner: Learner, model: Model, task: Task, order: Order) -> tuple[Result, Report]:
        """Train by DP-SGD. Return the result, and a report without what has to stay on the site."""
        if not is_torch_learner(learner):
            raise UnfitLearner(
                "only a TorchLearner does DP-SGD; return one from the entrypoint, or use privacy.mode Local"
            )
        if find_spec("opacus") is None:
            raise UnfitLearner("Opacus is missing; install fedkeel with the extra privacy")
        # A refusal lasts, because the refused attempt may have left something of the data in the module.
        if self._unfit:
            raise self._unfit
        self._has_trained = True
        try:
            return self._train(learner, model, task, order)
        except UnfitLearner as error:
            self._unfit = error
            raise

    def _train(self, learner: Learner, model: Model, task: Task, order: Order) -> tuple[Result, Report]:
        allowance = self._allowance(order, _digest(model))
        result = learner.train(model, replace(task, _allowance=allowance, _checkpoints=None))
        report = to_report(order, self._without_undisclosed(result), is_aborted=task.aborted)
        if report.outcome is not Outcome.OK:
            return result, report
        allowance.require_covered(to_model(result.model, "Result.model"))
        is_spent = not _can_afford(self._budget, [*self._account.spent(), *allowance.charged])
        if shared := self._data_account:
            is_spent = is_spent or not shared.can_afford([*shared.spent(), *allowance.charged])
        return result, replace(report, is_budget_spent=is_spent)

    def evaluate(self, learner: Learner, model: Model, task: Task, order: Order) -> Report:
        """Score a model. The scores leave, but their weight is a number of examples."""
        result = learner.evaluate(model, replace(task, _allowance=self._allowance(order, covered="")))
        report = to_report(order, result, is_aborted=task.aborted)
        if report.weight and not self._privacy.discloses("ExampleCount"):
            return replace(report, weight=1)
        return report

    def with_epsilon(self, report: Report) -> Report:
        """Add what the site has spent. Every report has it, because the one on training may be lost."""
        try:
            return replace(report, epsilon=epsilon(self._account.spent(), self._privacy.delta))
        except (StateLost, OSError, ImportError):
            # The site does not train in these cases, and its report on training says why.
            return report

    def _allowance(self, order: Order, covered: str) -> "_Allowance":
        return _Allowance(self._privacy, self._budget, self._account, self._data_account, order, covered)

    def _without_undisclosed(self, result: Result) -> Result:
        # What is no Result is left for `to_report` to refuse.
        if not isinstance(result, Result):
            return result
        if not self._privacy.discloses("TrainingMetrics"):
            result = replace(result, metrics={})
        if not self._privacy.discloses("ExampleCount"):
            result = replace(result, weight=1)
        return result


class _Allowance:
    """One task's access to the account. A subclass's `train` may run several loops, and each is charged.

    `covered` is the digest of the only model that may be trained or sent: at first the received one, and then
    the one that the last loop made.
    """

    def __init__(
        self,
        privacy: Privacy,
        budget: Privacy | RequiredPrivacy,
        account: Account,
        data_account: DataAccount | None,
        order: Order,
        covered: str,
    ) -> None:
        self.privacy = privacy
        self.charged: list[Steps] = []
        self._budget = budget
        self._account = account
        self._data_account = data_account
        self._order = order
        self._covered = covered
        self._planned: list[Steps] = []

    def require_covered(self, model: Mapping[str, Array]) -> None:
        if _digest(model) != self._covered:
            raise UnfitLearner(_OWN_TRAINING)

    def begin(self, model: Mapping[str, Array], sample_rate: float, steps: int) -> None:
        self.require_covered(model)
        planned = Steps(self.privacy.noise_multiplier, sample_rate, steps)
        self._account.charge(self._order.round, lambda spent: self._lost_steps(spent, like=planned))
        self._if_affordable(self._account.spent(), planned)
        if self._data_account:
            self._data_account.if_affordable(self._data_account.spent(), planned)
        self._planned.append(planned)

    def charge(self, trained: Mapping[str, Array]) -> None:
        steps = self._planned.pop()
        if self._data_account:
            self._data_account.charge(self._order.round, steps)
        self._account.charge(self._order.round, lambda spent: self._if_affordable(spent, steps))
        self.charged.append(steps)
        self._covered = _digest(trained)

    def _if_affordable(self, spent: list[Steps], steps: Steps) -> Steps:
        if not _can_afford(self._budget, [*spent, steps]):
            after = epsilon([*spent, steps], self._budget.delta)
            raise BudgetSpent(
                f"training would take the site to epsilon {after:.4g}, past its limit of "
                f"{self._budget.max_epsilon:g}"
            )
        return steps

    def _lost_steps(self, spent: list[Steps], like: Steps) -> Steps | None:
        """Return the fewest steps that bring the account up to the epsilon that the site once reported.

        There are none unless the account was lost, or restored from a backup. The aggregator's word is safe
        to take here, because it can only make the site stop sooner. The data set's account is not charged, or
        one aggregator could use up what is meant for other runs.
        """
        known = self._order.known_epsilon * (1 - _ROUNDING)
        if not epsilon(spent, self.privacy.delta) < known:
            return None
        notices.give(
            "The site's privacy account showed less than the site had reported, so the difference is "
            "charged. Its state folder was lost or restored, or two copies of the site have one each"
        )

        def is_enough(count: int) -> bool:
            return epsilon([*spent, replace(like, count=count)], self.privacy.delta) >= known

        return replace(like, count=bisect_left(range(_MAX_LOST_STEPS), True, lo=1, key=is_enough))


def _can_afford(budget: Privacy | RequiredPrivacy, spending: list[Steps]) -> bool:
    return budget.max_epsilon is None or epsilon(spending, budget.delta) <= budget.max_epsilon


def _digest(model: Mapping[str, Array]) -> str:
    digest = xxhash.xxh3_128()
    for name in sorted(model):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(model[name]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
