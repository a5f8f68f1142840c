import numpy as np
import pytest
from safetensors.numpy import save

from fedkeel.storage.tensor_files import write_tensors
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
def test_a_file_is_byte_for_byte_the_librarys(tmp_path, name):
    write_tensors(tmp_path / "f", MODELS[name], ("label", 'é "1"'))
    contiguous = {key: np.asarray(tensor, order="C") for key, tensor in MODELS[name].items()}
    assert (tmp_path / "f").read_bytes() == save(contiguous, {"label": 'é "1"'})
