"""The names of categories come from totals alone. The sites answer here with no run around them."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedkeel.spec.statistics import Statistics
from fedkeel.tables.describer import Describer
from fedkeel.tables.hashed_names import hash_of
from fedkeel.tables.table import to_table
from fedkeel.tensors.questions import pack_question, unpack_question
from fedkeel.workflows.inquiry import Answers, RunFails
from fedkeel.workflows.statistics.categories import categories_of
from fedkeel.workflows.statistics.columns import Column


class Sites:
    """Stands in for a panel. It hands on nothing but the totals of its sites' sums."""

    def __init__(self, tables, most=20, min_count=1):
        self.most = most
        limits = Statistics(minCount=min_count, maxCategories=most)
        self.describers = [
            Describer(to_table(table, "table()", lambda key: True), limits, None) for table in tables
        ]
        self.columns = [Column(key, key, True, False, []) for key in tables[0]]
        self.questions = []
        self.values_sent = 0

    def ask(self, kind, content):
        yield from ()
        question = unpack_question(pack_question(content))
        self.questions.append(question)
        sums = [describer.answer(question).sums for describer in self.describers]
        self.values_sent += sum(array.size for array in sums[0].values())
        return Answers(None, {name: sum(own[name].astype(np.int64) for own in sums) for name in sums[0]}, {})

    def search(self):
        try:
            next(categories_of(self, self.columns, self.most))
        except StopIteration as stop:
            return stop.value

    def topics(self):
        return [question["topic"] for question in self.questions]


def in_one_column(*values, **limits):
    return Sites([{"x": list(own)} for own in values], **limits)


def names_alike(bits):
    """Return two names whose hashes begin with the same bits."""
    seen = {}
    while True:
        name = f"ward {len(seen)}"
        other = seen.setdefault(hash_of(name.encode()) >> (64 - bits), name)
        if other != name:
            return sorted([name, other])


NAMES = ["a", "A", "a\0", "four", "five5", "Zürich", "東京", "\U0001fa7a" * 256, *map(str, range(4))]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.lists(st.sampled_from(NAMES), min_size=3, max_size=14), min_size=1, max_size=4),
    st.integers(2, 10),
    st.integers(1, 3),
)
def test_the_search_finds_what_reading_each_sites_names_would(values, most, min_count):
    counts = [Counter(own) for own in values if len(set(own)) <= most]
    sites_by_name = Counter(name for own in counts for name in own if own[name] >= min_count)
    is_disjoint = set(sites_by_name.values()) == {1}
    different = sum(map(len, counts)) if is_disjoint else len(sites_by_name)
    sites = in_one_column(*values, most=most, min_count=min_count)
    assert sites.search() == {"x": sorted(sites_by_name) if different <= most else None}
    assert different <= most or "spelling" not in sites.topics()


def test_names_whose_hashes_begin_alike_are_told_apart():
    names = names_alike(24)
    sites = in_one_column(names, names, names[:1])
    assert sites.search() == {"x": names}
    assert sites.topics().count("hashes") > 1


@pytest.mark.parametrize(
    "values",
    [
        [[f"MRN-{site}-{patient}" for patient in range(15)] * 2 for site in range(3)],
        [[f"MRN-{site}-{patient}" for patient in (0, 0, 1, 1, *range(2, 12))] for site in range(3)],
    ],
    ids=["too many names", "few names that no two sites share"],
)
def test_only_the_first_bits_of_the_hashes_of_identifiers_are_asked_for(values):
    sites = in_one_column(*values, min_count=2)
    assert sites.search() == {"x": None}
    assert set(sites.topics()) == {"variety", "split"}
    assert sites.topics().count("split") <= 3


def test_nothing_is_asked_about_a_column_that_the_survey_shows_to_hold_identifiers():
    sites = Sites([{"patient": ["p", "q"], "ward": ["x", "x"]}] * 3)
    sites.columns[0] = Column("patient", "patient", True, True, [])
    assert sites.search() == {"patient": None, "ward": ["x"]}
    assert all(question["columns"] == ["ward"] for question in sites.questions)


def test_a_site_does_not_answer_for_a_rare_name_even_if_asked_by_its_hash():
    (describer,) = in_one_column(["common"] * 5 + ["rare"] * 4, min_count=5).describers
    groups = np.array([[0, hash_of(b"rare"), 64]], np.uint64)
    for topic in ("hashes", "spelling"):
        answer = describer.answer(
            {"topic": topic, "columns": ["x"], "groups": groups, "sizes": np.array([4])}
        )
        assert not any(array.any() for array in answer.sums.values())


@pytest.mark.parametrize(("columns", "categories"), [(2000, 3), (1, 1000)])
def test_many_columns_or_categories_take_few_questions_and_values(columns, categories):
    table = {f"c{column}": [f"c{column}-{name}" for name in range(categories)] for column in range(columns)}
    sites = Sites([table] * 2, most=categories)
    assert sites.search() == {key: sorted(names) for key, names in table.items()}
    assert len(sites.questions) <= 12
    assert sites.values_sent < 120 * columns * categories


@pytest.mark.parametrize("topic", ["split", "hashes", "spelling"])
def test_a_table_that_changes_during_the_search_fails_the_run(topic):
    class Changing(Sites):
        def ask(self, kind, content):
            if content["topic"] == topic:
                self.describers[0] = in_one_column(["north"]).describers[0]
            return super().ask(kind, content)

    with pytest.raises(RunFails, match="categories of 'x' do not fit together"):
        Changing([{"x": ["east", "west"]}] * 3).search()
