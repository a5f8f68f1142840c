"""What is known of a round's updates, apart from their tensors."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Round:
    number: int
    step: int
    """How many earlier rounds changed the model."""
    weights: Mapping[str, float]
    """By site, in name order; all above 0."""
    metrics: Mapping[str, Mapping[str, float]]
    expected_updates: float = 0
    """Under Central privacy, what the sum is divided by, however many updates came."""
    min_updates: int = 1
    """With fewer, the model stays as it was."""
