import numpy as np
import pytest
from safetensors.numpy import save

from fedkeel.storage.tensor_files import in_written_order, open_tensors, write_tensors
from tests.builders import awkward_model

MODELS = {
    "every dtype": awkward_model(),
    "none": {},
    "odd names": {
        name: np.zeros(1) for name in ('"q"', "a\\b", "line\n\x01\x7f", "\U0001f600", "\uffff", "Z")
    },
    "big-endian": {"w": np.arange(3, dtype=">f4")},
    "large": {"w": np.arange(2**22 + 1, dtype=np.float32), "x": np.ones(3, np.float32)},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_file_of_tensors_in_name_order_is_byte_for_byte_the_librarys(tmp_path, name):
    write_tensors(tmp_path / "f", dict(sorted(MODELS[name].items())), ("label", 'é "1"'))
    contiguous = {key: np.asarray(tensor, order="C") for key, tensor in MODELS[name].items()}
    assert (tmp_path / "f").read_bytes() == save(contiguous, {"label": 'é "1"'})


@pytest.mark.parametrize("name", MODELS)
def test_a_file_keeps_the_order_of_its_tensors(tmp_path, name):
    model = dict(reversed(MODELS[name].items()))
    write_tensors(tmp_path / "f", model, ("label", ""))
    assert list(in_written_order(*open_tensors(tmp_path / "f"))) == list(model)


@pytest.mark.parametrize("order", ["2,0,1", "1,1", "b,a", ""])
def test_an_order_that_does_not_fit_the_tensors_is_ignored(tmp_path, order):
    (tmp_path / "f").write_bytes(save({"b": np.zeros(1), "a": np.zeros(1)}, {"fedkeel.order": order}))
    assert list(in_written_order(*open_tensors(tmp_path / "f"))) == ["a", "b"]
