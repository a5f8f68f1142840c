import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedkeel import Site
from fedkeel.learning.partition import dirichlet, iid

LABELS = np.arange(5000) % 10


def sites(count, seed=0):
    return [Site(name="", index=index, count=count, seed=seed) for index in range(count)]


@given(st.integers(1, 12), st.integers(0, 30), st.sampled_from([None, 1e-4, 0.5, 1e3]), st.integers(0, 9))
def test_every_example_goes_to_one_site_and_no_site_is_empty(count, spare, alpha, seed):
    labels = [["cat", "dog", "eel"][i % 3] for i in range(count + spare)]
    parts = [dirichlet(labels, s, alpha=alpha) if alpha else iid(len(labels), s) for s in sites(count, seed)]
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert min(map(len, parts)) >= (1 if alpha else len(labels) // count)


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.05, 0.5, 1), (100, 0.1, 0.15)])
def test_alpha_sets_how_much_one_label_dominates_a_site(alpha, low, high):
    counts = [np.bincount(LABELS[dirichlet(LABELS, site, alpha=alpha)]) for site in sites(10)]
    assert low < np.mean([count.max() / count.sum() for count in counts]) < high


def test_another_seed_gives_another_split():
    assert len({iid(100, sites(2, seed)[0]).tobytes() for seed in (0, 0, 1)}) == 2


def test_too_few_examples_are_refused():
    with pytest.raises(ValueError, match="2 examples cannot be split over 3 sites"):
        iid(2, sites(3)[0])
