"""Makes a script's task draw the same random numbers after a restart.

A script lives through many tasks, so its generators carry over from one to the next. A script that has been
started again would have lost their place.
"""

import gc
import hashlib
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedkeel import randomness
from fedkeel.api import Task
from fedkeel.scripts import state


class Seeds:
    """Seeds the global and the loaders' generators, from each task and from how they stood before the first.

    So a generator that the script has seeded is repeatable, and one that it has not stays unknown to the
    coordinator. Ranks that the script has seeded differently stay different.
    """

    def __init__(self, kept: Sequence[Any]) -> None:
        self._origins = {name: state.digest(start) for name, start in randomness.capture().items()}
        self._loaders_and_samplers = _loaders_and_samplers()
        # Accelerate gives a loader a generator unasked.
        held = [vars(found).get("generator") for found in self._loaders_and_samplers]
        self._of_loaders = [
            (generator, state.digest(generator.get_state().numpy()))
            for generator in held
            if hasattr(generator, "get_state") and not any(generator is other for other in kept)
        ]

    def follow(self, task: Task) -> None:
        # The coordinator chooses the tasks, and by repeating one could have DP-SGD repeat its noise.
        if "opacus" in sys.modules:
            return

        def seed_of(origin: str) -> int:
            return int.from_bytes(hashlib.sha256(f"{origin}/{task.round}/{task.seed}".encode()).digest()[:8])

        random.seed(seed_of(self._origins["python"]))
        np.random.seed(divmod(seed_of(self._origins["numpy"]), 2**32))
        if "torch" in self._origins:
            sys.modules["torch"].manual_seed(seed_of(self._origins["torch"]))
        for generator, origin in self._of_loaders:
            generator.manual_seed(seed_of(origin))
        self._restart_loaders(task)

    def _restart_loaders(self, task: Task) -> None:
        """Make the loaders forget the earlier tasks."""
        found = self._loaders_and_samplers
        shuffles_by_epoch = any(type(part).__name__ == "SeedableRandomSampler" for part in found)
        for part in found:
            # Persistent workers have generators of their own, so they are started anew.
            if vars(part).get("persistent_workers"):
                part._iterator = None
            # Accelerate's loaders count their epochs, and its seedable sampler shuffles by that count.
            if shuffles_by_epoch and "iteration" in vars(part):
                part.set_epoch(task.seed)


def _loaders_and_samplers() -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    kinds: tuple[type, ...] = (torch.utils.data.DataLoader, torch.utils.data.Sampler)
    if accelerate := sys.modules.get("accelerate.data_loader"):
        kinds += (accelerate.DataLoaderShard, accelerate.DataLoaderDispatcher)
    # isinstance would ask each object for its __class__, which sets off the lazy imports of some libraries.
    return [found for found in gc.get_objects() if issubclass(type(found), kinds)]
