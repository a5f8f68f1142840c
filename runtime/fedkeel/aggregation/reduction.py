"""How a workflow names the rule for a round. It holds no tensors, so the round machine can pass it on."""

from dataclasses import dataclass

from fedkeel.protocol.cohorts import SumInfo


@dataclass(frozen=True)
class Reduction:
    """A workflow's choice of how one round's uploads are combined."""

    rule: str
    """A name in the table of rules."""
    round: int
    expected_count: float = 0
    """Under Central privacy, the mean number of sites that are sampled."""
    in_any_order: bool = False
    """Whether the result is the same in any order, so that no upload has to wait for another."""
    sums: tuple[SumInfo, ...] = ()
    """Under secure aggregation, the sums that the uploads encode."""
