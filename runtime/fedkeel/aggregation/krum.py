"""Krum and multi-Krum (Blanchard et al., https://arxiv.org/abs/1703.02757).

An update's score is the sum of its squared whole-model distances to its n - f - 2 nearest others.
"""

import numpy as np

from fedkeel.aggregation.stacks import Models, points, squared_lengths


def choose(models: Models, count: int, byzantine: int, selected: int) -> list[int]:
    """Return the places of the updates with the lowest scores. Of equals, the earlier name wins."""
    distances = np.zeros((count, count))
    for stack in points(models):
        for site in range(count - 1):
            distances[site, site + 1 :] += squared_lengths(stack[site + 1 :] - stack[site])
    # The first of each sorted row is the update's distance to itself.
    scores = np.sort(distances + distances.T, axis=1)[:, 1 : count - byzantine - 1].sum(axis=1)
    return sorted(np.argsort(scores, kind="stable")[:selected].tolist())
