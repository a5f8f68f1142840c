"""The privacy that all runs together have spent on one data set of a consortium's member.

A run charges this account before its own, and before anything leaves. So a crash in between can only make
the site stop sooner.
"""

from collections.abc import Iterable

from fedkeel.collaborator.account import Account, BudgetSpent
from fedkeel.collaborator.process.ipc import DataBudget
from fedkeel.privacy import accountant, dp_sgd
from fedkeel.privacy.dp_sgd import Steps


class DataAccount:
    """Reads and charges one data set's account for one mode of privacy."""

    def __init__(self, budget: DataBudget) -> None:
        self.budget = budget
        self._account = Account(budget.folder)

    def spent(self) -> list[Steps]:
        return self._account.spent()

    def epsilon(self, spending: Iterable[Steps]) -> float:
        """Return the cost by the accountant that single runs of this mode use, so that the figures agree."""
        if self.budget.mode == "Record":
            return dp_sgd.epsilon(spending, self.budget.delta)
        return local_epsilon(spending, self.budget.delta)

    def can_afford(self, spending: Iterable[Steps]) -> bool:
        limit = self.budget.max_epsilon
        return limit is None or self.epsilon(spending) <= limit

    def if_affordable(self, spent: list[Steps], steps: Steps) -> Steps:
        """Return the steps, or raise BudgetSpent if they would pass the limit."""
        if not self.can_afford([*spent, steps]):
            raise BudgetSpent(
                f"more training would take this site's data past epsilon {self.budget.max_epsilon:g}, "
                "its limit for all runs together"
            )
        return steps

    def charge(self, round: int, steps: Steps) -> None:
        self._account.charge(round, lambda spent: self.if_affordable(spent, steps))


def local_updates(noise_multiplier: float, count: int) -> Steps:
    """Return updates under Local privacy as steps. Each is the Gaussian mechanism with no sampling."""
    return Steps(noise_multiplier, 1.0, count)


def local_epsilon(spending: Iterable[Steps], delta: float) -> float:
    unit_updates = sum(steps.count / steps.noise_multiplier**2 for steps in spending)
    return accountant.gaussian_epsilon(1.0, [(1.0, unit_updates)], delta)
