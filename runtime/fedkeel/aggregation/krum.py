"""Krum and multi-Krum (Blanchard et al., https://arxiv.org/abs/1703.02757).

An update's score is the sum of its squared whole-model distances to its n - f - 2 nearest others.
"""

import numpy as np

from fedkeel.aggregation.reducer import Context, Contribution, Reduced, Unusable
from fedkeel.aggregation.stacks import points, squared_lengths
from fedkeel.aggregation.weighted_mean import mean_of
from fedkeel.tensors.dtypes import Array


class Krum:
    """Keeps every update, and gives the weighted mean of those with the lowest scores."""

    def __init__(self, context: Context) -> None:
        self._spec = context.spec.aggregation
        self._infos = context.combined
        self._updates: list[Contribution] = []

    def add(self, contribution: Contribution) -> None:
        self._updates.append(contribution)

    def finish(self) -> Reduced:
        count = len(self._updates)
        needed = self._spec.updates_to_compare
        if count < needed:
            raise Unusable(f"Krum needs {needed} updates to compare, and there were {count}")
        byzantine = self._spec.byzantine or 0
        # Select fewer than the spec says if sites are missing. Otherwise hostile updates could be included.
        selected = min(self._spec.selected or 1, count - byzantine)
        # Of two equal scores, the site with the earlier name wins.
        ranking = np.argsort(self._scores(byzantine), kind="stable")
        return mean_of(self._infos, [self._updates[place] for place in sorted(ranking[:selected])])

    def _scores(self, byzantine: int) -> Array:
        count = len(self._updates)
        distances = np.zeros((count, count))
        for stack in points(self._infos, self._updates):
            for site in range(count - 1):
                distances[site, site + 1 :] += squared_lengths(stack[site + 1 :] - stack[site])
        nearest_first = np.sort(distances + distances.T, axis=1)
        # The first of each row is the update's distance to itself.
        scores: Array = nearest_first[:, 1 : count - byzantine - 1].sum(axis=1)
        return scores
