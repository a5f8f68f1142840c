"""The SHA-256 digests that bind a site's result to its task, and its masks to a cohort.

Every field is hashed with a label and with its length, so that no two lists of fields give the same bytes.
"""

import json
from collections.abc import Iterable

from cryptography.hazmat.primitives import hashes

from fedkeel.protocol.cohorts import Cohort, Entry
from fedkeel.protocol.tasks import Order
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.dtypes import as_bytes

PROTOCOL = "fedkeel secure aggregation 1"

Field = tuple[str, str | memoryview]


def digest(subject: str, fields: Iterable[Field]) -> str:
    hashing = hashes.Hash(hashes.SHA256())
    for label, value in ((PROTOCOL, subject), *fields):
        for part in (label, value):
            content = part.encode() if isinstance(part, str) else part
            hashing.update(len(content).to_bytes(8, "big"))
            hashing.update(content)
    return hashing.finalize().hex()


def input_digest(received: Bundle) -> str:
    """Return the digest of a model or a question. The CRC in its Reference would be easy to forge."""
    # The bundle's buffer will not do, because its padding may hold anything.
    units = Bundle(received.layout.fused, received.buffer).arrays().values()
    return digest("input", [("layout", received.layout.text), *(("data", as_bytes(u).data) for u in units)])


def task_digest(order: Order, shared_settings: str, statistics_json: str, received: str) -> str:
    """Return T, the digest of everything that the aggregator has to give all members alike.

    `received` is the input's digest.
    """
    rate = order.learning_rate
    fields = [
        ("kind", order.kind.value),
        ("step", order.step.stem),
        ("learning rate", "" if rate is None else float(rate).hex()),
        ("settings", shared_settings),
        ("statistics", statistics_json),
        ("input", received),
    ]
    return digest("task", fields)


def entry_digest(entry: Entry) -> str:
    """Return the digest of an entry without its signature."""
    fields = [
        ("site", entry.site),
        ("task", entry.task),
        ("weight", float(entry.weight).hex()),
        ("public key", entry.public_key),
        ("previous", entry.previous),
        ("pins", json.dumps(sorted(entry.pins.items()))),
        ("min peers", str(entry.min_peers)),
        ("study", entry.study),
        ("signer", entry.signer),
    ]
    return digest("entry", fields)


def cohort_digest(cohort: Cohort) -> str:
    """Return C, which a site pledges itself to, and from which its masks are derived."""
    entries = [("entry", entry_digest(entry)) for entry in cohort.entries]
    sums = [("sum", json.dumps([info.name, info.shape, info.type])) for info in cohort.sums]
    return digest("cohort", [*entries, *sums])
