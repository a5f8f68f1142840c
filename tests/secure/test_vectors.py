"""Fixed vectors for the digests and the masks, and what becomes of uploads whose masks do not cancel.

Sites of different versions mask for one another. If a literal here changes, so must the protocol's version.
"""

from dataclasses import replace

import numpy as np
import pytest

from fedkeel.aggregation.masked import MasksDidNotCancel
from fedkeel.masking.digests import cohort_digest, digest, input_digest, task_digest
from fedkeel.masking.masks import Masks
from fedkeel.protocol.cohorts import Cohort, SumInfo, cohort_from_json, cohort_to_json
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.tensors.bundle import Bundle
from tests.secure import by_the_book
from tests.secure.arithmetic import (
    bundle_of,
    cohort_of,
    entry_of,
    key_of,
    masked_answer,
    masked_answers,
    masked_update,
    masked_updates,
    mean_of,
    secure_spec,
    totals_of,
)

MODEL = {"w": np.array([1, -2, 0.5], np.float32), "steps": np.array(7)}
ORDER = Order(Kind.TRAIN, 3, learning_rate=0.1, exchange=1)
SETTINGS = '{"secureAggregation": {}, "seed": 5}'
STATISTICS = '{"rows": 9}'
T = "808fdf46fa63c766fa50fe0a9e8d49fc0097cea18bd246c6a1390f1e648694f0"
COHORT = Cohort(
    (
        replace(entry_of("a", 1), task=T),
        replace(entry_of("b", 2.0), task=T, previous="ab" * 32),
        replace(entry_of("c", 5), task=T, pins={"b": "2", "a": "1"}, min_peers=2, study="s", signer="30"),
    )
)
C = "12fb69c732d5d9f9e697b7474232255c0f6a881d33c4144398ae4e3a9b3dfc12"


def t_of(order=ORDER, settings=SETTINGS, statistics=STATISTICS, model=MODEL, buffers=()):
    return task_digest(order, settings, statistics, input_digest(bundle_of(model, buffers)))


def test_the_digest_of_a_task_is_fixed():
    layout = '{"model": [["w", "float32", [3], false], ["steps", "int64", [], true]]}'
    data = [("data", tensor.tobytes()) for tensor in MODEL.values()]
    fields = {
        "kind": "train",
        "step": "00000003-0001",
        "learning rate": "0x1.999999999999ap-4",
        "settings": SETTINGS,
        "statistics": STATISTICS,
        "input": by_the_book.digest("input", [("layout", layout), *data]),
    }
    assert by_the_book.digest("task", fields.items()) == T
    assert t_of() == T


@pytest.mark.parametrize(
    "other",
    [
        {"order": replace(ORDER, kind=Kind.ANSWER)},
        {"order": replace(ORDER, round=4)},
        {"order": replace(ORDER, exchange=2)},
        {"order": replace(ORDER, learning_rate=np.nextafter(0.1, 1))},
        {"order": replace(ORDER, learning_rate=None)},
        {"settings": SETTINGS.replace("5", "6")},
        {"statistics": ""},
        {"model": MODEL | {"steps": np.array(8)}},
        {"model": MODEL | {"w": MODEL["w"].reshape(1, 3)}},
        {"model": MODEL | {"w": MODEL["w"].view(np.int32)}},
        {"model": {"v": MODEL["w"], "steps": MODEL["steps"]}},
        {"buffers": ["w"]},
    ],
)
def test_the_digest_of_a_task_covers_all_that_sites_must_be_given_alike(other):
    assert t_of(**other) != T


def test_the_digest_of_a_task_leaves_out_what_differs_between_honest_sites():
    assert t_of(replace(ORDER, attempt=2, seed=9, state_round=2, site_count=4)) == T


def test_the_digest_of_a_model_leaves_out_its_padding():
    model = {"a": np.ones(3, np.int8), "b": np.ones(3, np.int8), "c": np.ones(1, np.float32)}
    clean = bundle_of(model)
    dirty = Bundle(clean.layout, np.full_like(clean.buffer, 0xFF))
    dirty.fill(*clean.layout.sections, model)
    assert dirty.buffer.tobytes() != clean.buffer.tobytes()
    assert input_digest(dirty) == input_digest(clean)


def test_text_cannot_move_from_one_field_to_the_next():
    assert digest("x", [("a", "bc"), ("d", "")]) != digest("x", [("a", "b"), ("cd", "")])


def test_the_digest_of_a_cohort_is_fixed():
    assert by_the_book.cohort_digest(COHORT) == C
    assert cohort_digest(COHORT) == C
    assert cohort_digest(cohort_from_json(cohort_to_json(COHORT))) == C


def test_the_digest_of_a_cohort_with_sums_is_fixed():
    cohort = replace(COHORT, sums=(SumInfo("n", (), "integer"), SumInfo("x", (2, 3), "float64")))
    expected = "e8e959a98cb2fdf7d33fa42699af1262b591d3aaf61a0199306e5b4280c712ac"
    assert by_the_book.cohort_digest(cohort) == expected
    assert cohort_digest(cohort) == expected


@pytest.mark.parametrize("field", vars(COHORT.entries[2]))
def test_the_digest_of_a_cohort_covers_all_of_an_entry_but_its_signature(field):
    *others, last = COHORT.entries
    value = {"weight": 6, "min_peers": 1, "pins": {"b": "2", "a": "3"}}.get(field, "00")
    changed = Cohort((*others, replace(last, **{field: value})))
    assert (cohort_digest(changed) == C) == (field == "signature")


def masks_of_b_by_the_book(count, bits=64):
    a, _, c = COHORT.entries
    with_a, with_c = (by_the_book.pair_mask("b", key_of("b"), peer, COHORT, count) for peer in (a, c))
    return (with_c >> np.uint64(64 - bits)) - (with_a >> np.uint64(64 - bits))


def masks_of_b():
    return Masks("b", key_of("b"), COHORT)


def test_the_masks_are_fixed_however_the_vector_is_cut_up():
    words = np.zeros(100_003, np.uint64)
    masks = masks_of_b()
    for part in np.split(words, [1, 1, 4, 70_001]):
        masks.add_to(part)
    assert words[[0, 1, -1]].tolist() == [5681705025983239690, 304894611131024952, 17989517580249917116]
    assert np.array_equal(words, masks_of_b_by_the_book(len(words)))


def test_the_upload_of_an_update_is_fixed():
    trained = {"w": np.array([2, -2, 0], np.float32), "steps": np.array(11)}
    upload = masked_update(secure_spec(), bundle_of(MODEL), trained, 1 / 4, masks_of_b())
    words = [2**40, 0, -(2**39), 2**42]
    assert (upload - masks_of_b_by_the_book(5)).view(np.int64).tolist() == [*words, sum(words)]


def test_the_upload_of_sums_is_fixed():
    answer = {"x": np.array(-0.75), "n": np.array(-3), "y": np.array(2.5, np.float32)}
    infos = (SumInfo("n", (), "integer"), SumInfo("x", (), "float64"), SumInfo("y", (), "float32"))
    masks = iter(masks_of_b_by_the_book(98, bits=52).view(np.int64).reshape(-1, 2).tolist())
    expected = []
    # Each type's part has a pair of words for each digit: one of the value, and one of the check.
    for number, digits in [(-3, 2), (5 << 3 * 52 - 1, 6), (-3 << 21 * 52 - 2, 41)]:
        rows = [next(masks) for _ in range(digits)]
        pair = [number + sum(row[side] << 52 * digit for digit, row in enumerate(rows)) for side in (0, 1)]
        expected += [masked >> 52 * digit & 2**52 - 1 for digit in range(digits) for masked in pair]
    assert masked_answer(answer, infos, masks_of_b()).tolist() == expected


class Updates:
    """Three sites' uploads of an update, and the aggregator's rule for them."""

    bits = 64

    def __init__(self):
        self._spec = secure_spec()
        self._received = bundle_of(MODEL)
        self.cohort = cohort_of([1, 1, 1])
        self.uploads = masked_updates(self._spec, self._received, [MODEL] * 3, [1, 1, 1])

    def upload(self, masks):
        return masked_update(self._spec, self._received, MODEL, 1 / 3, masks)

    def combine(self, uploads):
        return mean_of(self._spec, self._received, uploads)["steps"]


class Sums:
    """The same for sums of all three types."""

    bits = 52
    _answer = {"steps": np.array([7, 0]), "x": np.array(0.1), "y": np.array(2, np.float32)}

    def __init__(self):
        self._infos, self.uploads = masked_answers([self._answer] * 3)
        self.cohort = cohort_of([1, 1, 1], self._infos)

    def upload(self, masks):
        return masked_answer(self._answer, self._infos, masks)

    def combine(self, uploads):
        return totals_of(self._infos, uploads)["steps"][0] / 3


@pytest.fixture(params=[Updates, Sums])
def exchange(request):
    return request.param()


def test_uploads_add_up_in_any_order(exchange):
    assert exchange.combine(exchange.uploads) == 7
    assert exchange.combine(exchange.uploads[::-1]) == 7


def test_a_flipped_bit_in_any_word_commits_nothing(exchange):
    first, *others = exchange.uploads
    for place in range(len(first)):
        for bit in (0, 1 + place % 50, exchange.bits - 1):
            flipped = first.copy()
            flipped[place] ^= np.uint64(2**bit)
            with pytest.raises(MasksDidNotCancel, match="nothing of round 1 was committed"):
                exchange.combine([flipped, *others])


def test_a_flipped_spare_bit_of_sums_commits_nothing_wrong():
    answers = [{"x": np.array([1.5, -2]), "n": np.array(5)}] * 3
    infos, (first, *others) = masked_answers(answers)
    for place in range(len(first)):
        for bit in (52, 62, 63):
            flipped = first.copy()
            flipped[place] ^= np.uint64(2**bit)
            try:
                totals = totals_of(infos, [flipped, *others])
            except MasksDidNotCancel:
                continue
            # The spare bits of a number's top digit are dropped.
            assert {name: total.tolist() for name, total in totals.items()} == {"n": 15, "x": [4.5, -6]}


def test_a_wrong_key_commits_nothing(exchange):
    wrong = exchange.upload(Masks("s0000", key_of("another"), exchange.cohort))
    with pytest.raises(MasksDidNotCancel):
        exchange.combine([wrong, *exchange.uploads[1:]])


def test_masks_for_another_cohort_commit_nothing(exchange):
    cohort = cohort_of([1, 1, 2], exchange.cohort.sums)
    wrong = exchange.upload(Masks("s0000", key_of("s0000"), cohort))
    with pytest.raises(MasksDidNotCancel):
        exchange.combine([wrong, *exchange.uploads[1:]])


@pytest.mark.parametrize("added", [[0, 1], [0, 1, 1], [0, 1, 2, 2]])
def test_a_missing_or_repeated_upload_commits_nothing(exchange, added):
    with pytest.raises(MasksDidNotCancel):
        exchange.combine([exchange.uploads[index] for index in added])
