"""Splits one data set over the `replicas` of an entry, for experiments. Every site draws the same lots."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedkeel.api import Site

__all__ = ["dirichlet", "iid"]


def iid(size: int, site: Site) -> NDArray[np.intp]:
    """Return the indices of this site's share of `size` examples. Shares differ in length by at most 1."""
    _require_enough(size, site)
    return np.sort(np.random.default_rng(site.seed).permutation(size)[site.index :: site.count])


def dirichlet(labels: ArrayLike, site: Site, *, alpha: float) -> NDArray[np.intp]:
    """Return the indices of this site's examples, with each label spread by a draw from Dirichlet(alpha).

    An `alpha` of 0.1 gives most sites only a few labels, and one of 100 is close to `iid`. No site is left
    without an example. See Yurochkin et al., https://arxiv.org/abs/1905.12022.
    """
    labels, lots = np.asarray(labels), np.random.default_rng(site.seed)
    if labels.ndim != 1:
        raise ValueError(f"labels has shape {labels.shape}; give one label per example")
    if not 0 < alpha < np.inf:
        raise ValueError(f"alpha is {alpha}; give a number above 0")
    _require_enough(len(labels), site)
    classes = np.unique(labels, return_inverse=True)[1]
    owners = np.empty(len(labels), np.intp)
    for members in np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1]):
        counts = lots.multinomial(len(members), lots.dirichlet(np.full(site.count, alpha)))
        owners[lots.permutation(members)] = np.repeat(np.arange(site.count), counts)
    for empty in np.flatnonzero(np.bincount(owners, minlength=site.count) == 0):
        owners[np.argmax(owners == np.bincount(owners).argmax())] = empty
    return np.flatnonzero(owners == site.index)


def _require_enough(size: int, site: Site) -> None:
    if size < site.count:
        raise ValueError(f"{size} examples cannot be split over {site.count} sites; lower replicas")
