"""Saves and restores random generators: Python's, numpy's and torch's global ones, and any that are passed.

torch is looked up rather than imported, so that a process without it does not load it.
"""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

State = dict[str, Any]
"""The saved state of the generators. It holds only arrays and JSON values."""


def capture(generators: Sequence[Any] = ()) -> State:
    """Return the state of the global generators and of `generators`, which are numpy's or torch's."""
    for generator in generators:
        if not (isinstance(generator, np.random.Generator) or hasattr(generator, "manual_seed")):
            raise TypeError(
                f"a generator is a {type(generator).__name__}; use numpy's default_rng or torch.Generator"
            )
    state: State = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "generators": [_state_of(generator) for generator in generators],
    }
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = [device.numpy() for device in torch.cuda.get_rng_state_all()]
    return state


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state().numpy()


def restore(state: State, generators: Sequence[Any] = ()) -> None:
    """Put back a state that `capture` returned. Pass `generators` in the same order as then."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch: Any = sys.modules.get("torch")
    for generator, saved in zip(generators, state["generators"], strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = saved
        else:
            generator.set_state(torch.tensor(saved))
    if torch and "torch" in state:
        torch.set_rng_state(torch.tensor(state["torch"]))
        for device, saved in enumerate(state.get("cuda", ())[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.tensor(saved), device)


def start_afresh() -> None:
    """Seed the global generators from the system's entropy, as a new process has them."""
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
