import pytest

from tests.surface.listing import PINNED, breaks, fields, signature, surface

RELEASED = set(PINNED.read_text().splitlines())


def test_nothing_that_was_released_is_broken():
    assert breaks(RELEASED, surface()) == []


def test_all_that_is_public_is_pinned():
    assert sorted(surface() - RELEASED) == [], "if users are to rely on these, run make generate"


@pytest.mark.parametrize(
    ("later", "is_break"),
    [
        (lambda a, b=1, c=2: None, False),
        (lambda a=0, b=1: None, False),
        (lambda a, c=1: None, True),
        (lambda a, b=2: None, True),
        (lambda a, *, b=1: None, True),
        (lambda a, b=1, *, c: None, True),
    ],
)
def test_a_changed_function_is_judged(later, is_break):
    assert bool(breaks(set(signature(lambda a, b=1: None, "f")), set(signature(later, "f")))) == is_break


@pytest.mark.parametrize(
    ("later", "is_break"),
    [
        ({"properties": {"a": {"enum": [1, 2]}, "b": {"required": ["c"]}}}, False),
        ({"properties": {"a": {"enum": [2]}}}, True),
        ({"properties": {"a": {"enum": [1], "maximum": 1}}}, True),
        ({"properties": {"a": {"enum": [1]}}, "required": ["a"]}, True),
        ({"properties": {"a": {"enum": [1]}}, "x-kubernetes-validations": [{"fieldPath": ".a"}]}, True),
    ],
)
def test_a_changed_schema_is_judged(later, is_break):
    earlier = {"properties": {"a": {"enum": [1]}}}
    assert bool(breaks(set(fields(earlier, "s")), set(fields(later, "s")))) == is_break
