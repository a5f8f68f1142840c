"""Where a TorchLearner's randomness comes from: the task's seed, or under DP-SGD the system's entropy.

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

_INNER = ("sampler", "batch_sampler", "loader", "dataloader", "data_loader")
"""The attributes under which a loader or a sampler holds another."""
_TWISTER_WORDS = 624
_TWISTER_OFFSET = 24
"""In a CPU generator's state, the seed and three counters come before the words, which take 8 bytes each."""


def generators_of(data: Iterable[Any]) -> list[Any]:
    """The torch and numpy generators that a loader and its samplers hold, each once."""
    held = [getattr(part, name) for part, name in _generator_places(data)]
    return list({id(generator): generator for generator in held}.values())


def follow_seed(seed: int, data: Iterable[Any]) -> None:
    """The loader gets new generators, because the user may draw secret noise from the ones that it had."""
    torch.manual_seed(seed)
    for place, (part, name) in enumerate(_generator_places(data)):
        old = getattr(part, name)
        # With the task's seed itself, each would repeat the global generator's numbers.
        own_seed = int.from_bytes(hashlib.sha256(f"{seed}/{place}".encode()).digest()[:4], "big")
        if _is_from_entropy(old):
            continue
        if isinstance(old, torch.Generator):
            setattr(part, name, torch.Generator(old.device).manual_seed(own_seed))
        else:
            setattr(part, name, np.random.default_rng(own_seed))
    for part in _parts(data):
        # Workers that outlive an epoch keep their generators, and skip a draw that new ones take.
        if isinstance(part, torch.utils.data.DataLoader) and part.persistent_workers:
            part._iterator = None


def keep_dp_sgd_secret(module: torch.nn.Module, data: Iterable[Any]) -> None:
    """If Opacus has a part in training this module, let all of torch's randomness follow entropy."""
    if "opacus" not in sys.modules:
        return
    optimizers = _private_optimizers(module)
    samplers = list(filter(is_opacus, _parts(data)))
    if not optimizers and (samplers or any(hasattr(p, "grad_sample") for p in module.parameters())):
        notices.give(
            "The module or the loader is Opacus's, but no optimizer is, so nothing is clipped or noised. "
            "Give TorchLearner the optimizer that make_private returns"
        )
    if not (optimizers or samplers):
        return
    # Opacus gets generators of its own, so that code which seeds the global one cannot reach them.
    for optimizer in optimizers:
        optimizer.generator = _scrambled(torch.Generator(optimizer.params[0].device))
    for sampler in samplers:
        if hasattr(sampler, "generator") and sampler.generator is None:
            sampler.generator = torch.Generator()
    for part, name in _generator_places(data):
        old = getattr(part, name)
        is_torchs = isinstance(old, torch.Generator)
        setattr(part, name, _scrambled(torch.Generator(old.device)) if is_torchs else np.random.default_rng())
    torch.manual_seed(secrets.randbits(64))
    _scrambled(torch.default_generator)


def _private_optimizers(module: torch.nn.Module) -> list[Any]:
    """All objects are searched, because the user's code may hold one inside a wrapper or a closure."""
    kind = sys.modules["opacus.optimizers"].DPOptimizer
    ours = set(module.parameters())
    found = [held for held in gc.get_objects() if issubclass(type(held), kind)]
    return [
        held for held in found if hasattr(held, "original_optimizer") and not ours.isdisjoint(held.params)
    ]


def _is_from_entropy(generator: Any) -> bool:
    """A user who has not chosen a generator's seed may be relying on nobody knowing it."""
    if isinstance(generator, torch.Generator):
        seed = generator.initial_seed()
        return seed >= 2**32 and seed != torch.Generator().initial_seed()
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64


def _generator_places(data: Iterable[Any]) -> list[tuple[Any, str]]:
    """The objects and attributes that hold a generator. Of the data itself, only `generator` shuffles."""
    places = {
        (id(part), name): (part, name)
        for part in _parts(data)
        for name, value in getattr(part, "__dict__", {}).items()
        if isinstance(value, torch.Generator | np.random.Generator)
        and (part is not data or name == "generator")
    }
    return list(places.values())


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
