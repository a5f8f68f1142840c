"""A held result comes back as it was stored, or not at all."""

import numpy as np
import pytest

from fedkeel.collaborator.secure.files import Held, MaskingFiles, Note
from fedkeel.protocol.cohorts import Entry, Step
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.layout import Section
from tests.builders import assert_identical

STEP = Step(1, 1)
MODEL = {"w": np.float32([1, 2, 3])}
NOTE = Note(
    work="w",
    input="i",
    entry=Entry(site="a", task="t", weight=1, public_key="00"),
    private_key="11",
    report=Report(Order(Kind.TRAIN, 1), Outcome.OK, 1),
    sums=(),
)


@pytest.fixture
def files(tmp_path):
    files = MaskingFiles(tmp_path)
    files.hold(STEP, Held(NOTE, Bundle.of(Section.MODEL, MODEL)))
    return files


def test_a_result_and_its_note_come_back(files):
    held = files.held(STEP)
    assert held.note == NOTE
    assert_identical(held.result[Section.MODEL], MODEL)


def test_a_flipped_bit_or_a_cut_at_any_byte_is_noticed(files):
    (path,) = files.root.glob("held/*")
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        path.write_bytes(whole[:index] + bytes([byte ^ 1]) + whole[index + 1 :])
        assert files.held(STEP) is None, index
        path.write_bytes(whole[:index])
        assert files.held(STEP) is None, index
