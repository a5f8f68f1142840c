"""How a workflow names the rule for a round. It holds no tensors, so the round machine can pass it on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reduction:
    """A workflow's choice of how one round's uploads are combined."""

    rule: str
    """A name in the table of rules."""
    round: int
    expected_count: float = 0
    """Under Central privacy, the mean number of sites that are sampled."""
