"""What DP-SGD costs, by Opacus's Rényi accountant (Abadi et al., https://arxiv.org/abs/1607.00133).

Opacus is an extra and loads torch, so it is imported only when there are steps to account for.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from fedkeel.tensors.dtypes import Array


class UnfitLearner(Exception):
    """The learner cannot be trained by DP-SGD. The message gives the fix, and quotes no data."""

    def __init__(self, why: str) -> None:
        super().__init__(f"Record privacy cannot train this learner: {why}")


@dataclass(frozen=True)
class Steps:
    """Some steps of DP-SGD that all cost the same."""

    noise_multiplier: float
    sample_rate: float
    count: int


def merged(spending: Iterable[Steps]) -> list[Steps]:
    """Return the same steps, with one entry for each noise multiplier and sample rate."""
    counts: dict[Steps, int] = {}
    for steps in spending:
        kind = replace(steps, count=0)
        counts[kind] = counts.get(kind, 0) + steps.count
    return [replace(kind, count=count) for kind, count in counts.items()]


def epsilon(spending: Iterable[Steps], delta: float) -> float:
    """Return what `RDPAccountant.get_epsilon` gives after these steps.

    The accountant's two functions are called directly, because it would work out each step's divergences
    anew for every report, which takes longer than a small round.
    """
    costs = [
        steps.count * _divergences(steps.noise_multiplier, steps.sample_rate) for steps in merged(spending)
    ]
    if not costs:
        return 0.0
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import get_privacy_spent

    # Opacus warns if other orders might give a lower epsilon. This one is a valid bound all the same.
    with warnings.catch_warnings(action="ignore"):
        found, _order = get_privacy_spent(orders=RDPAccountant.DEFAULT_ALPHAS, rdp=sum(costs), delta=delta)
    return max(0.0, float(found))


@lru_cache(1024)
def _divergences(noise_multiplier: float, sample_rate: float) -> Array:
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import compute_rdp

    orders = RDPAccountant.DEFAULT_ALPHAS
    found: Array = compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=orders)
    return found
