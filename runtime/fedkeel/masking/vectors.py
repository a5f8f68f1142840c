"""The vector of words that a site uploads, for an update or for sums.

An update's vector has a word for each value of the model, in the layout's order. One more word follows: the
sum of the others before masking. It shows the aggregator whether the masks have cancelled.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from fedkeel.masking import changes, sums
from fedkeel.masking.masks import WORD_BITS, Masks
from fedkeel.protocol.cohorts import SumInfo
from fedkeel.spec.site_settings import MaskingSettings
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import Section, TensorInfo


def vector_info(model: BundleLayout | None, infos: Sequence[SumInfo]) -> TensorInfo:
    """Describe the one tensor of a masked upload. It has these sums, or if there are none, an update."""
    if infos or model is None:
        word_count = sums.word_count(infos)
    else:
        word_count = sum(info.size for info in model.fused) + 1
    return TensorInfo("masked", "uint64", (word_count,), section=Section.MASKED)


@lru_cache(2)
def layout_of(vector: TensorInfo) -> BundleLayout:
    """Return the same layout for the same vector, because a layout keeps what it has worked out."""
    return BundleLayout.of([vector])


def encode_update(
    trained: Bundle, received: Bundle, share: float, settings: MaskingSettings, masks: Masks, words: Array
) -> int:
    """Fill `words` with the masked update. Return a checksum of what they were before masking."""
    check = 0
    start = 0
    for block in _blocks(trained, received, share, settings):
        check = (check + int(block.sum())) % 2**WORD_BITS
        masks.add_to(block)
        words[start : start + len(block)] = block
        start += len(block)
    words[start] = np.uint64(check)
    masks.add_to(words[start:])
    return check


def _blocks(trained: Bundle, received: Bundle, share: float, settings: MaskingSettings) -> Iterator[Array]:
    layout = received.layout.fused
    before = Bundle(layout, received.buffer).arrays()
    for info, values in Bundle(layout, trained.buffer).arrays().items():
        yield from changes.encode(info, values, before[info], share, settings)
