"""Works out what the scripted aggregator can read from the uploads that it has recorded."""

from itertools import combinations

import numpy as np

from fedkeel.masking.masks import public_key_of
from fedkeel.tensors.layout import Section
from tests.secure.arithmetic import key_of
from tests.secure.by_the_book import pair_mask
from tests.secure.scripted import LESSONS, SCALE, SITES, words_of

_SMALL = 2**50
"""A sum of a few updates is below this. All eight words under a mask are so with a chance of 2^-104."""
ROUNDING = 64


def readable(uploads, noise=ROUNDING):
    """Return each smallest group of sites, such as "abd", whose part can be told from that of the others.

    The uploads are summed with every choice of -1, 0 and 1. The small results may then be scaled and added at
    will, so that unequal shares hide nothing. Whatever is below `noise`, in words, counts as 0.
    """
    results = _small_sums(list(map(_without_known_masks, uploads))).reshape(-1, len(SITES), LESSONS)

    def rank(sites):
        parts = results[:, [SITES.index(site) for site in sites]].reshape(len(results), -1)
        return np.linalg.matrix_rank(parts.astype(np.float64), noise) if sites else 0

    groups = []
    for size in range(1, len(SITES) + 1):
        for group in map(set, combinations(SITES, size)):
            # The rank drops if some mixture of the results is 0 at all other sites, and yet is not 0.
            if rank(set(SITES) - group) < rank(SITES) and not any(found < group for found in groups):
                groups.append(group)
    return {"".join(sorted(group)) for group in groups}


def _small_sums(vectors):
    """Return the small ones among all 3^n sums. The first word sifts them, and the others confirm."""
    if not vectors:
        return np.zeros((1, len(SITES) * LESSONS), np.int64)
    vectors = np.unique(vectors, axis=0)
    firsts = np.zeros(1, np.int64)
    for vector in vectors:
        firsts = (firsts[:, None] + vector[:1] * [-1, 0, 1]).reshape(-1)
    places = np.flatnonzero((firsts > -_SMALL) & (firsts < _SMALL))
    sums = (np.stack(np.unravel_index(places, [3] * len(vectors)), axis=1) - 1) @ vectors
    return sums[((sums > -_SMALL) & (sums < _SMALL)).all(axis=1)]


def _without_known_masks(upload):
    """Return the words of `w`, modulo 2^64, less the masks of the members whose keys the aggregator has."""
    if upload.cohort is None:
        return np.rint(upload.bundle[Section.MODEL]["w"].reshape(-1) * SCALE).astype(np.int64)
    cohort = upload.cohort
    words = words_of(upload).copy()
    spare_bits = np.uint64(12 if cohort.sums else 0)
    own = next(entry for entry in cohort.entries if entry.site == upload.site)
    for peer in cohort.entries:
        if peer.public_key == public_key_of(key_of(peer.site)):
            mask = pair_mask(peer.site, key_of(peer.site), own, cohort, len(words)) >> spare_bits
            words = words - mask if own.site < peer.site else words + mask
    if cohort.sums:
        low, high = words.reshape(2, -1)
        words = low + (high << np.uint64(52))
    return words[: len(SITES) * LESSONS].view(np.int64)
