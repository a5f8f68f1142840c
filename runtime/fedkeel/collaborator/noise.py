"""Warns when a learner seeds its own DP-SGD with a seed that the coordinator knows.

torch and Opacus are looked up rather than imported, so that a process without them does not load them.
"""

import sys
from collections.abc import Collection

from fedkeel import notices
from fedkeel.api import Learner
from fedkeel.collaborator.building import is_torch_learner


def warn_of_known_noise(learner: Learner, known_seeds: Collection[int]) -> None:
    """Give a notice if Opacus is in use and torch was last seeded with one of `known_seeds`.

    Call this after training, while torch still has the seed that the learner gave it.
    """
    if "opacus" not in sys.modules or is_torch_learner(learner):
        return
    if sys.modules["torch"].initial_seed() in known_seeds:
        notices.give(
            "The learner imports Opacus, and has seeded torch with site.seed or task.seed. Whoever has the "
            "manifest can draw noise that follows those again, and subtract it. Call torch.seed() before "
            "training, or use TorchLearner, which keeps the noise secret"
        )
