"""Checks that a TorchLearner's parts can be trained by DP-SGD, and says what to change if not."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset

from fedkeel import notices
from fedkeel.learning.torch_descent import Descent
from fedkeel.learning.torch_seeds import is_opacus
from fedkeel.learning.torch_state import needs_closure, parameters_of
from fedkeel.privacy.dp_sgd import UnfitLearner
from fedkeel.spec.privacy import Privacy

_MADE_PRIVATE = "it has been through Opacus's make_private, which fedkeel replaces; remove that call"


def require_fit(module: torch.nn.Module, descent: Descent) -> None:
    if any(map(is_opacus, descent.optimizers)) or hasattr(module, "autograd_grad_sample_hooks"):
        raise UnfitLearner(_MADE_PRIVATE)
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm):
            raise UnfitLearner(
                f"the layer {name!r} is a {type(layer).__name__}, which mixes the records of a batch; use "
                "GroupNorm or LayerNorm instead, as opacus.validators.ModuleValidator.fix(module) does"
            )
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter.dtype not in (torch.float32, torch.float64):
            raise UnfitLearner(
                f"the parameter {name!r} is {parameter.dtype}, in which clipping is not exact enough; "
                "keep it as float32, and give TorchLearner autocast=torch.bfloat16"
            )
    if descent.scalers:
        raise UnfitLearner("its gradients would be clipped while scaled; use no scaler, and torch.bfloat16")
    if any(map(needs_closure, descent.optimizers)):
        raise UnfitLearner(
            "its optimizer looks at the loss itself, as LBFGS does; use one such as SGD or Adam"
        )
    held = {parameter for optimizer in descent.optimizers for parameter in parameters_of(optimizer)}
    if any(parameter.requires_grad for parameter in held.difference(module.parameters())):
        raise UnfitLearner(
            "its optimizer holds a tensor that is not the module's, and so would get no gradient; "
            "make it a parameter of the module, and name it in localTensors if it should stay on the site"
        )


def plain_loader(data: Iterable[Any]) -> DataLoader[Any]:
    """Return the training data as a loader whose sampler may be replaced without changing what it means."""
    if is_opacus(data):
        raise UnfitLearner(_MADE_PRIVATE)
    is_plain = type(data).__iter__ is DataLoader.__iter__
    if not isinstance(data, DataLoader) or not is_plain or isinstance(data.dataset, IterableDataset):
        raise UnfitLearner(
            "DP-SGD draws each batch from single records; give train_data as a plain DataLoader over a "
            "dataset that has a length and an index"
        )
    sampler = data.sampler
    takes_each_record = type(sampler) is SequentialSampler or (
        type(sampler) is RandomSampler and sampler.num_samples == len(data.dataset)  # type: ignore[arg-type]
    )
    if data.batch_size is None or not takes_each_record:
        raise UnfitLearner(
            "DP-SGD draws its own batches, and would ignore the loader's sampler; give the DataLoader a "
            "batch_size and no sampler, and choose its records with torch.utils.data.Subset"
        )
    return data


def would_disclose(evaluate_data: Iterable[Any], train_data: Iterable[Any], privacy: Privacy) -> bool:
    """Whether the scores would be training metrics that have to stay on the site. If so, give a notice."""
    if privacy.discloses("TrainingMetrics") or not _share_a_record(evaluate_data, train_data):
        return False
    notices.give(
        "The site gives no scores, because evaluate_data has records of its training data, and epsilon does "
        "not cover scores. Evaluate on other records, or add TrainingMetrics to privacy.disclose"
    )
    return True


def _share_a_record(first: Iterable[Any], second: Iterable[Any]) -> bool:
    first_source, first_indices = _source_of(getattr(first, "dataset", first))
    second_source, second_indices = _source_of(getattr(second, "dataset", second))
    if first_source is not second_source:
        return False
    if first_indices is None or second_indices is None:
        return True
    return not set(first_indices).isdisjoint(second_indices)


def _source_of(dataset: Any) -> tuple[Any, list[int] | None]:
    """Return the dataset beneath any Subsets, and the indices that they take from it. None means all."""
    if not isinstance(dataset, Subset):
        return dataset, None
    source, inner = _source_of(dataset.dataset)
    indices = [int(index) for index in dataset.indices]
    if inner is None:
        return source, indices
    return source, [inner[index] for index in indices]
