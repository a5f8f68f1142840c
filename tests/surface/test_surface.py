import click
import pytest

from tests.surface.listing import PINNED, breaks, commands, fields, signature, surface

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


@pytest.mark.parametrize(
    ("loose", "strict"),
    [
        ({"type": "string"}, {"type": "string", "enum": ["a"]}),
        ({"maximum": 10}, {"maximum": 9}),
        ({"minimum": 0}, {"minimum": 0.5}),
        ({}, {"minItems": 1}),
        ({"pattern": "^a$|^b$"}, {"pattern": "^a$"}),
        ({"x-kubernetes-preserve-unknown-fields": True}, {}),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, {"anyOf": [{"type": "integer"}]}),
    ],
)
def test_a_field_may_be_loosened_but_not_tightened(loose, strict):
    loose, strict = set(fields(loose, "s")), set(fields(strict, "s"))
    assert (bool(breaks(loose, strict)), breaks(strict, loose)) == (True, [])


@pytest.mark.parametrize("narrower", [click.IntRange(1, 9), click.IntRange(2), click.Choice(["1"])])
def test_a_flag_may_not_be_narrowed(narrower):
    before, after = (
        set(commands(click.Command("c", params=[click.Option(["--n"], type=kind)]), "c"))
        for kind in (click.IntRange(1), narrower)
    )
    assert breaks(before, after)
