"""Seeds a TorchLearner's randomness: from the task's seed, or under DP-SGD from the system's entropy.

The coordinator knows every task's seed. Noise that followed it could be drawn again and subtracted, and a
known sample of batches would lose the privacy that sampling adds.
"""

import gc
import hashlib
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from fedkeel import notices

_INNER_ATTRIBUTES = ("sampler", "batch_sampler", "loader", "dataloader", "data_loader")
"""The attributes under which a loader or a sampler holds another."""
_GENERATORS = (torch.Generator, np.random.Generator)
_TWISTER_WORDS = 624
_TWISTER_OFFSET = 24
"""In a CPU generator's state, the seed and three counters come before the words, which take 8 bytes each."""


def generators_of(data: Iterable[Any]) -> list[Any]:
    """Return the torch and numpy generators that a loader and its samplers hold, each once."""
    held = [getattr(part, name) for part, name in _generator_places(data)]
    return list({id(generator): generator for generator in held}.values())


def follow_seed(seed: int, data: Iterable[Any]) -> None:
    """Seed torch, and the generators of the loader, from the task's seed.

    The loader gets new generators instead of having its own seeded again, because the user may also draw
    secret noise from those.
    """
    _seed_every_device(seed)
    for place, (part, name) in enumerate(_generator_places(data)):
        old = getattr(part, name)
        if _is_from_entropy(old):
            continue
        # Each generator gets a seed of its own. With the task's, it would repeat the global one's numbers.
        digest = hashlib.sha256(f"{seed}/{place}".encode()).digest()
        own_seed = int.from_bytes(digest[:4], "big")
        if isinstance(old, torch.Generator):
            setattr(part, name, torch.Generator(old.device).manual_seed(own_seed))
        else:
            setattr(part, name, np.random.default_rng(own_seed))
    for part in _loaders_and_samplers(data):
        # Persistent workers are started anew. Old ones would keep their generators, and the loader would skip
        # the draw that it makes for new ones.
        if isinstance(part, torch.utils.data.DataLoader) and part.persistent_workers:
            part._iterator = None


def _seed_every_device(seed: int) -> None:
    """Do what `torch.manual_seed` does.

    That function formats a stack trace for each kind of absent device, which takes as long as a small batch.
    """
    accelerators = getattr(torch, "accelerator", None)
    if accelerators and not accelerators.is_available():
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def keep_dp_sgd_secret(module: torch.nn.Module, data: Iterable[Any]) -> None:
    """If Opacus has a part in training this module, let all of torch's randomness follow entropy."""
    if "opacus" not in sys.modules:
        return
    optimizers = _private_optimizers(module)
    samplers = list(filter(is_opacus, _loaders_and_samplers(data)))
    is_module_private = any(hasattr(parameter, "grad_sample") for parameter in module.parameters())
    if not optimizers and (samplers or is_module_private):
        notices.give(
            "The module or the loader is Opacus's, but no optimizer is, so nothing is clipped or noised. "
            "Give TorchLearner the optimizer that make_private returns"
        )
    if not (optimizers or samplers):
        return
    # Opacus gets generators of its own, so that code which seeds the global one cannot reach them.
    for optimizer in optimizers:
        optimizer.generator = _fill_with_entropy(torch.Generator(optimizer.params[0].device))
    for sampler in samplers:
        if hasattr(sampler, "generator") and sampler.generator is None:
            sampler.generator = torch.Generator()
    for part, name in _generator_places(data):
        old = getattr(part, name)
        if isinstance(old, torch.Generator):
            setattr(part, name, _fill_with_entropy(torch.Generator(old.device)))
        else:
            setattr(part, name, np.random.default_rng())
    follow_entropy()


def follow_entropy() -> None:
    """Seed torch's global generators from the system's entropy."""
    torch.manual_seed(secrets.randbits(64))
    _fill_with_entropy(torch.default_generator)


def _private_optimizers(module: torch.nn.Module) -> list[Any]:
    """Return the Opacus optimizers that train this module.

    All live objects are searched, because the user's code may hold one inside a wrapper or a closure.
    """
    kind = sys.modules["opacus.optimizers"].DPOptimizer
    ours = set(module.parameters())
    found = [held for held in gc.get_objects() if issubclass(type(held), kind)]
    return [
        held for held in found if hasattr(held, "original_optimizer") and not ours.isdisjoint(held.params)
    ]


def _is_from_entropy(generator: Any) -> bool:
    """Return whether the generator's seed is so long that it seems to come from the system's entropy.

    Such a generator is left alone, because its user may rely on nobody knowing the seed.
    """
    if isinstance(generator, torch.Generator):
        seed = generator.initial_seed()
        return seed >= 2**32 and seed != torch.Generator().initial_seed()
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64


def _generator_places(data: Iterable[Any]) -> list[tuple[Any, str]]:
    """Return each object and attribute name under which the loader or its samplers hold a generator.

    On `data` itself only the attribute `generator` counts, because that is the one that shuffles.
    """
    places = {}
    for part in _loaders_and_samplers(data):
        for name, value in getattr(part, "__dict__", {}).items():
            if (part is not data or name == "generator") and issubclass(type(value), _GENERATORS):
                places[id(part), name] = (part, name)
    return list(places.values())


def is_opacus(found: object) -> bool:
    return any(kind.__module__.startswith("opacus.") for kind in type(found).__mro__)


def _fill_with_entropy(generator: torch.Generator) -> torch.Generator:
    """Seed the generator from the system's entropy, and return it.

    A CPU generator uses only 32 bits of a seed, few enough to try them all. So its whole state is filled.
    """
    generator.manual_seed(secrets.randbits(64))
    if generator.device.type == "cpu":
        state = generator.get_state()
        words = state.numpy()[_TWISTER_OFFSET:][: 8 * _TWISTER_WORDS].view(np.uint64)
        words[:] = np.frombuffer(os.urandom(4 * _TWISTER_WORDS), np.uint32)
        generator.set_state(state)
    return generator


def _loaders_and_samplers(data: object) -> Iterator[Any]:
    yield data
    for name in _INNER_ATTRIBUTES:
        inner = getattr(data, "__dict__", {}).get(name)
        if inner is not None:
            yield from _loaders_and_samplers(inner)
