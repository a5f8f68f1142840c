"""Splits one data set over the `replicas` of an entry, for experiments.

Every site computes the same split from `site.seed`, and takes its own share of it.
"""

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
    labels = np.asarray(labels)
    generator = np.random.default_rng(site.seed)
    if labels.ndim != 1:
        raise ValueError(f"labels has shape {labels.shape}; give one label per example")
    if not 0 < alpha < np.inf:
        raise ValueError(f"alpha is {alpha}; give a number above 0")
    _require_enough(len(labels), site)
    owners = np.empty(len(labels), np.intp)
    for examples in _indices_by_label(labels):
        proportions = generator.dirichlet(np.full(site.count, alpha))
        counts = generator.multinomial(len(examples), proportions)
        owners[generator.permutation(examples)] = np.repeat(np.arange(site.count), counts)
    _fill_empty_sites(owners, site.count)
    return np.flatnonzero(owners == site.index)


def _indices_by_label(labels: NDArray[np.generic]) -> list[NDArray[np.intp]]:
    _, classes = np.unique(labels, return_inverse=True)
    class_ends = np.cumsum(np.bincount(classes))
    return np.split(np.argsort(classes, kind="stable"), class_ends[:-1])


def _fill_empty_sites(owners: NDArray[np.intp], site_count: int) -> None:
    """Give each site that has no example the first example of the site that has most."""
    sizes = np.bincount(owners, minlength=site_count)
    for empty_site in np.flatnonzero(sizes == 0):
        largest_site = np.bincount(owners).argmax()
        first_example = np.argmax(owners == largest_site)
        owners[first_example] = empty_site


def _require_enough(size: int, site: Site) -> None:
    if size < site.count:
        raise ValueError(f"{size} examples cannot be split over {site.count} sites; lower replicas")
