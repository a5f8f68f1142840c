"""How a tensor is addressed, after OpenFL's TensorKey."""

from typing import NamedTuple

from fedkeel.tensors.layout import Section

AGGREGATOR = "fedkeel:aggregator"
"""The origin of the global model. No site can have this name."""

MODEL = "model"
TRAINED = "trained"
AGGREGATED = "aggregated"
DELTA = "delta"
COMPRESSED = "compressed"
LOSSY_COMPRESSED = "lossy_compressed"
LOSSY_DECOMPRESSED = "lossy_decompressed"


class TensorKey(NamedTuple):
    """The address of one tensor. Its tags say what has been done to it."""

    name: str
    origin: str
    """The node that owns the tensor."""
    round: int
    tags: frozenset[str]
    section: Section = Section.MODEL

    def with_tag(self, tag: str) -> "TensorKey":
        return TensorKey(self.name, self.origin, self.round, self.tags | {tag}, self.section)

    def without_tag(self, tag: str) -> "TensorKey":
        return TensorKey(self.name, self.origin, self.round, self.tags - {tag}, self.section)

    def from_site(self, site: str) -> "TensorKey":
        """The key of one site's copy. The prefix keeps a site's name from being taken for another tag."""
        return self.with_tag(f"site:{site}")


def model_key(name: str, round: int, section: Section = Section.MODEL) -> TensorKey:
    """The key of a tensor that goes down to the sites."""
    return TensorKey(name, AGGREGATOR, round, frozenset({MODEL}), section)


def trained_key(
    name: str, round: int, origin: str = AGGREGATOR, section: Section = Section.MODEL
) -> TensorKey:
    """The key of a tensor that comes up from a site."""
    return TensorKey(name, origin, round, frozenset({TRAINED}), section)
