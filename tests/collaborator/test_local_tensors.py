"""A tensor with several names stays on its site under all of them."""

import numpy as np
import pytest
from torch import nn

from fedkeel import Learner
from fedkeel.collaborator.parts import Parts
from fedkeel.collaborator.results import BadResult
from fedkeel.spec.site_settings import SiteSettings
from tests.learning.test_torch import learner as torch_learner

pytestmark = pytest.mark.filterwarnings("ignore:A local tensor stays")
FLAT = np.arange(12.0)


class Holding(Learner):
    def __init__(self, model):
        self.model = model

    def initial_model(self):
        return self.model

    def train(self, model, task):
        raise NotImplementedError


def parts_of(learner, *patterns):
    return Parts(SiteSettings.model_validate({"localTensors": list(patterns)}), learner)


def uploaded(learner, *patterns):
    return list(parts_of(learner, *patterns).first_upload(learner.initial_model())[0])


def test_tied_weights_stay_whichever_name_matches_and_the_user_is_told():
    module = nn.ModuleDict({"embed": nn.Embedding(3, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 3)})
    module["head"].weight = module["embed"].weight
    with pytest.warns(UserWarning, match="'embed.weight' is 'head.weight'"):
        assert uploaded(torch_learner(module), "head.*") == ["mix.weight", "mix.bias"]


def test_views_that_overlap_stay_and_their_neighbours_in_one_buffer_travel():
    own = FLAT[:8:2].reshape(2, 2)
    model = {"own": own, "transposed": own.T, "between": FLAT[1:6:2], "tail": FLAT[6:9], "end": FLAT[:7:-1]}
    assert uploaded(Holding(model), "own") == ["between"]


def test_a_copy_that_training_shows_to_be_tied_is_not_sent():
    model = {"own": FLAT.copy(), "twin": FLAT.copy(), "flat": np.zeros(3), "own_flat": np.zeros(3)}
    parts = parts_of(Holding(model), "own*")
    received = {name: model[name] for name in ("twin", "flat")}
    untied = {name: tensor + 1 for name, tensor in model.items()} | {"twin": FLAT + 2}
    assert list(parts.split(untied, {}, received)[0]) == ["twin", "flat"]
    with pytest.raises(BadResult, match="'twin' has the trained values of the local tensor 'own'"):
        parts.split(untied | {"twin": FLAT + 1}, {}, received)


def test_a_run_that_the_first_release_began_goes_on_and_leaks_no_more():
    parts = parts_of(Holding({"own": FLAT, "alias": FLAT, "w": np.zeros(1)}), "own")
    received = {"alias": FLAT + 50, "w": np.zeros(1)}
    whole = parts.whole_model(received, {"own": FLAT + 100})
    assert whole["alias"][0] == 100
    shared, _ = parts.split({name: tensor + 1 for name, tensor in whole.items()}, {}, received)
    assert (shared["alias"][0], shared["w"][0]) == (50, 1)
