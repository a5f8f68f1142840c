"""Where a TorchLearner's randomness comes from: the task's seed, or under DP-SGD the system's entropy.

The coordinator knows every task's seed. Noise that followed it could be drawn again and subtracted, and a
known sample of batches would lose the privacy that sampling adds.
"""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

_INNER = ("sampler", "batch_sampler", "loader", "dataloader", "data_loader")
"""The attributes under which a loader or a sampler holds another."""
_TWISTER_WORDS = 624
_TWISTER_OFFSET = 24
"""In a CPU generator's state, the seed and three counters come before the words, which take 8 bytes each."""


def generators_of(data: Iterable[Any]) -> list[Any]:
    """The torch and numpy generators that a loader and its samplers hold, each once."""
    held = (value for part in _parts(data) for value in getattr(part, "__dict__", {}).values())
    return list({id(g): g for g in held if isinstance(g, torch.Generator | np.random.Generator)}.values())


def follow_seed(seed: int, data: Iterable[Any]) -> None:
    torch.manual_seed(seed)
    for place, generator in enumerate(generators_of(data)):
        # With the task's seed itself, each would repeat the global generator's numbers.
        own_seed = int.from_bytes(hashlib.sha256(f"{seed}/{place}".encode()).digest()[:4], "big")
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own_seed)
        else:
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
    for part in _parts(data):
        # Workers that outlive an epoch keep their generators, and skip a draw that new ones take.
        if isinstance(part, torch.utils.data.DataLoader) and part.persistent_workers:
            part._iterator = None


def is_private(optimizers: Sequence[object], data: Iterable[Any]) -> bool:
    return any(map(is_opacus, [*optimizers, *_parts(data)]))


def follow_entropy(optimizers: Sequence[Any], data: Iterable[Any]) -> None:
    """Opacus gets generators of its own, so that code which seeds the global one cannot reach them."""
    for optimizer in filter(is_opacus, optimizers):
        optimizer.generator = _scrambled(torch.Generator(optimizer.params[0].device))
    for part in filter(is_opacus, _parts(data)):
        if hasattr(part, "generator") and part.generator is None:
            part.generator = torch.Generator()
    torch.manual_seed(secrets.randbits(64))
    for generator in (torch.default_generator, *generators_of(data)):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)().state
        else:
            _scrambled(generator)


def is_opacus(found: object) -> bool:
    return any(kind.__module__.startswith("opacus.") for kind in type(found).__mro__)


def _scrambled(generator: torch.Generator) -> torch.Generator:
    """On the CPU only 32 bits of a seed count, few enough to try them all. So the whole state is filled."""
    generator.manual_seed(secrets.randbits(64))
    if generator.device.type == "cpu":
        state = generator.get_state()
        words = state.numpy()[_TWISTER_OFFSET:][: 8 * _TWISTER_WORDS].view(np.uint64)
        words[:] = np.frombuffer(os.urandom(4 * _TWISTER_WORDS), np.uint32)
        generator.set_state(state)
    return generator


def _parts(data: object) -> Iterator[Any]:
    yield data
    for name in _INNER:
        if (inner := getattr(data, "__dict__", {}).get(name)) is not None:
            yield from _parts(inner)
