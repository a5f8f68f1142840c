"""Models as frameworks hold them."""

from collections import namedtuple

import numpy as np
import pytest
import torch

from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.frameworks import converter_to
from fedkeel.tensors.nesting import Form
from fedkeel.tensors.returned import to_model
from tests.local.conftest import new_project, project  # noqa: F401

Pair = namedtuple("Pair", "w b")


def test_a_nested_model_of_any_framework_comes_back_in_its_own_form():
    import jax

    model = {
        "torch": {"half": torch.ones(2, dtype=torch.bfloat16), "grad": torch.ones(1, requires_grad=True)},
        "layers": [Pair(jax.numpy.ones(2, "bfloat16"), np.float32(3)), (), {7: np.arange(2)}],
    }
    flat = to_model(model, "the model")
    assert {name: array.dtype.name for name, array in flat.items()} == {
        "torch/half": "bfloat16",
        "torch/grad": "float32",
        "layers/0/0": "bfloat16",
        "layers/0/1": "float32",
        "layers/2/7": "int64",
    }
    back = Form(model, converter_to).fill({name: array.copy() for name, array in flat.items()})
    assert jax.tree.structure(back) == jax.tree.structure(model)
    assert torch.equal(back["torch"]["half"], model["torch"]["half"])
    assert isinstance(back["layers"][0].w, jax.Array)
    assert back["layers"][2][7].tolist() == [0, 1]


def test_a_state_dict_keeps_its_layers_versions():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert Form(state, converter_to).fill(to_model(state, ""))._metadata == state._metadata


def test_two_tensors_with_one_path_are_refused():
    with pytest.raises(TensorError, match="two tensors have the path 'a/b'"):
        to_model({"a/b": np.zeros(1), "a": {"b": np.zeros(1)}}, "")


@pytest.mark.parametrize(
    ("initial", "trained"),
    [
        ("{'a': {'b': torch.zeros(1)}}", "{'a': {'b': torch.from_numpy(model['a']['b']) + 1}}"),
        ("{'a/b': torch.zeros(1)}", "{'a/b': torch.from_numpy(model['a/b']) + 1}"),
    ],
)
def test_a_learner_gets_arrays_that_are_nested_as_its_initial_model_is(project, initial, trained):  # noqa: F811
    (project.folder / "mine.py").write_text(f"""
import torch, fedkeel
class Mine(fedkeel.Learner):
    def __init__(self, site): pass
    def initial_model(self): return {initial}
    def train(self, model, task): return fedkeel.Result(model={trained})
""")
    project.write("mine:Mine").play()
    assert project.model()["a/b"].tolist() == [2]
