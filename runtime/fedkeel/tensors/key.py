"""How a tensor is addressed, after OpenFL's TensorKey."""

from typing import NamedTuple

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
    name: str
    origin: str
    """The node that owns the tensor."""
    round: int
    tags: frozenset[str]

    def with_tag(self, tag: str) -> "TensorKey":
        return TensorKey(self.name, self.origin, self.round, self.tags | {tag})

    def without_tag(self, tag: str) -> "TensorKey":
        return TensorKey(self.name, self.origin, self.round, self.tags - {tag})

    def from_site(self, site: str) -> "TensorKey":
        """One site's contribution to this key. The prefix keeps a site named `model` harmless."""
        return self.with_tag(f"site:{site}")


def model_key(name: str, round: int) -> TensorKey:
    return TensorKey(name, AGGREGATOR, round, frozenset({MODEL}))


def trained_key(name: str, round: int, origin: str = AGGREGATOR) -> TensorKey:
    return TensorKey(name, origin, round, frozenset({TRAINED}))
