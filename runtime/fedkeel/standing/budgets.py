"""Works out, before a run begins, whether its data set can afford it.

This only saves the consortium time. The limit itself is kept by the charge that each run makes.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from typing import Literal

from fedkeel import limits
from fedkeel.collaborator.account import Account
from fedkeel.collaborator.data_account import DataAccount, local_epsilon, local_updates
from fedkeel.collaborator.process.ipc import DataBudget
from fedkeel.collaborator.state import StateLost
from fedkeel.privacy.dp_sgd import Steps, merged
from fedkeel.spec.privacy import Privacy
from fedkeel.standing.file import DataSet
from fedkeel.standing.proposals import Proposal, Unfit
from fedkeel.standing.site import PRIVACY_FOLDER, Site

_DEFAULT_DELTA = 1e-5


def account_of(site: Site, data: DataSet, mode: Literal["Local", "Record"]) -> DataAccount:
    """Return a data set's account. Spending is counted without a limit too, since one may be set later."""
    limit = data.privacy if data.privacy and data.privacy.mode == mode else None
    budget = DataBudget(
        folder=site.state_dir / PRIVACY_FOLDER / data.name / mode.lower(),
        mode=mode,
        max_epsilon=limit.max_epsilon if limit else None,
        delta=limit.delta if limit else _DEFAULT_DELTA,
    )
    return DataAccount(budget)


def account_for(proposal: Proposal) -> DataAccount | None:
    """Return the account that a run charges, if it has Local or Record privacy."""
    if proposal.privacy is None:
        return None
    return account_of(proposal.site, proposal.data, "Local" if proposal.settings.privacy else "Record")


def accounts_in_use(site: Site) -> Iterator[tuple[DataSet, DataAccount]]:
    """Yield each account that has a limit, or has been charged."""
    for data in site.file.data:
        for account in (account_of(site, data, "Local"), account_of(site, data, "Record")):
            if account.budget.max_epsilon or account.budget.folder.exists():
                yield data, account


def spent_epsilon(account: DataAccount) -> float:
    """Return what an account has spent, or NaN if it is damaged or Opacus is missing."""
    try:
        return account.epsilon(account.spent())
    except (StateLost, ImportError):
        return math.nan


class Reservations:
    """What the runs that have been admitted so far have yet to spend, by account."""

    def __init__(self) -> None:
        self._reserved: defaultdict[DataBudget, list[Steps]] = defaultdict(list)

    def admit(self, proposal: Proposal, *, reserves: bool) -> None:
        """Raise Unfit if the run would pass its data set's limit."""
        account = account_for(proposal)
        privacy = proposal.privacy
        if not (account and privacy and account.budget.max_epsilon and "Train" in proposal.offer.terms.tasks):
            return
        if account.budget.mode == "Record" and not find_spec("opacus"):
            raise Unfit("this site lacks Opacus; it has to install fedkeel with the extra privacy")
        try:
            own = Account(proposal.folder).spent()
            spent = account.spent()
        except StateLost:
            raise Unfit(
                "this site's count of privacy is damaged; it has to restore its state folder"
            ) from None
        rest = [_whole_cost(proposal, privacy), *_refunded(own)]
        reserved = self._reserved[account.budget]
        total = [steps for steps in merged([*spent, *reserved, *rest]) if steps.count > 0]
        if not account.can_afford(total):
            raise Unfit(_too_dear(account, total, has_reservations=bool(reserved)))
        if reserves:
            reserved += rest


def _whole_cost(proposal: Proposal, privacy: Privacy) -> Steps:
    """Return the most that a run spends from its first round to its last."""
    if proposal.settings.privacy:
        rounds = proposal.offer.course.get("rounds")
        if not isinstance(rounds, int) or not 0 < rounds <= limits.MAX_ROUNDS:
            rounds = limits.MAX_ROUNDS
        return _affordable_updates(privacy.noise_multiplier, rounds, privacy.max_epsilon, privacy.delta)
    # The cost of DP-SGD depends on the learner's batches, so only the run's own limit can bound it.
    if privacy.max_epsilon is None:
        raise Unfit(
            "this site limits epsilon across runs, so a run under Record privacy has to say how much it "
            "spends; set privacy.maxEpsilon"
        )
    return _one_step_that_costs(privacy.max_epsilon, privacy.delta)


@lru_cache(limits.MAX_OFFERS)
def _affordable_updates(noise_multiplier: float, rounds: int, limit: float | None, delta: float) -> Steps:
    def is_too_many(count: int) -> bool:
        return limit is not None and local_epsilon([local_updates(noise_multiplier, count)], delta) > limit

    return local_updates(noise_multiplier, bisect_left(range(1, rounds + 1), True, key=is_too_many))


@lru_cache(limits.MAX_OFFERS)
def _one_step_that_costs(epsilon: float, delta: float) -> Steps:
    """Return the one unsampled step that costs just under epsilon. It stands in for the run's many steps."""
    too_little, enough = 1e-4, 1e8
    for _ in range(40):
        middle = math.sqrt(too_little * enough)
        if local_epsilon([local_updates(middle, 1)], delta) > epsilon:
            too_little = middle
        else:
            enough = middle
    return local_updates(enough, 1)


def _refunded(spending: list[Steps]) -> list[Steps]:
    """Return the steps with negative counts, because the data set's account has them already."""
    return [replace(steps, count=-steps.count) for steps in spending]


def _too_dear(account: DataAccount, total: list[Steps], *, has_reservations: bool) -> str:
    counted = "with what earlier runs have spent"
    if has_reservations:
        counted += " and approved ones have yet to spend"
    fix = "lower privacy.maxEpsilon"
    if account.budget.mode == "Local":
        fix = "lower rounds, or raise privacy.noiseMultiplier"
    return (
        f"the run would take this site's data to epsilon {account.epsilon(total):.3g}, {counted}, and the "
        f"limit is {account.budget.max_epsilon:g}; {fix}"
    )
