"""A tensor with several names stays on its site under all of them."""

import numpy as np
import pytest
from torch import nn

from fedkeel import Learner
from fedkeel.collaborator.results import BadResult
from fedkeel.collaborator.sharing import Sharing
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.layout import Section
from tests.learning.test_torch import learner as torch_learner

pytestmark = pytest.mark.filterwarnings("ignore:A local tensor stays")
MODEL = Section.MODEL
FLAT = np.arange(12.0)


class Holding(Learner):
    def __init__(self, model):
        self.model = model

    def initial_model(self):
        return self.model


def sharing_of(learner, *patterns):
    return Sharing(SiteSettings.model_validate({"localTensors": list(patterns)}), learner)


def uploaded(learner, *patterns):
    return list(sharing_of(learner, *patterns).shared_at_first({MODEL: learner.initial_model()})[MODEL])


def shared_of(sharing, trained, received):
    sections, _ = sharing.split({MODEL: trained, Section.OPTIMIZER: {}}, Bundle.of(MODEL, received))
    return sections[MODEL]


def test_tied_weights_stay_whichever_name_matches_and_the_user_is_told():
    module = nn.ModuleDict({"embed": nn.Embedding(3, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 3)})
    module["head"].weight = module["embed"].weight
    with pytest.warns(UserWarning, match="'embed.weight' is 'head.weight'"):
        assert uploaded(torch_learner(module), "head.*") == ["mix.weight", "mix.bias"]


def test_views_that_overlap_stay_and_their_neighbours_in_one_buffer_travel():
    own = FLAT[:8:2].reshape(2, 2)
    model = {"own": own, "transposed": own.T, "between": FLAT[1:6:2], "tail": FLAT[6:9], "end": FLAT[:7:-1]}
    assert uploaded(Holding(model), "own") == ["between"]


def test_a_learner_that_returns_copies_of_a_modules_tensors_keeps_its_ties():
    norm = nn.BatchNorm1d(1, affine=False)
    module = nn.ModuleDict({"first": norm, "out": nn.Linear(1, 1, bias=False), "again": norm})
    copies = {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}
    assert uploaded(Holding(copies), "first.*") == ["out.weight"]


def test_a_tie_that_only_training_shows_is_refused_and_a_copy_is_pointed_out(recwarn):
    model = {"own": FLAT.copy(), "twin": FLAT.copy(), "flat": np.zeros(3), "own_flat": np.zeros(3)}
    sharing = sharing_of(Holding(model), "own*")
    received = {name: model[name] for name in ("twin", "flat")}
    untied = {name: tensor + 1 for name, tensor in model.items()} | {"twin": FLAT + 2}
    assert list(shared_of(sharing, untied, received)) == ["twin", "flat"]
    assert not recwarn
    with pytest.raises(BadResult, match="'twin' shares memory with the local tensor 'own'"):
        shared_of(sharing, untied | {"twin": untied["own"][::-1]}, received)
    with pytest.warns(
        UserWarning, match="'twin' leaves the site with the very values of the local tensor 'own'"
    ):
        shared_of(sharing, untied | {"twin": FLAT + 1}, received)


def test_a_run_that_the_first_release_began_goes_on_and_leaks_no_more():
    sharing = sharing_of(Holding({"own": FLAT, "alias": FLAT, "w": np.zeros(1)}), "own")
    received = {"alias": FLAT + 50, "w": np.zeros(1)}
    whole = sharing.whole_model(received, {"own": FLAT + 100})
    assert whole["alias"][0] == 100
    shared = shared_of(sharing, {name: tensor + 1 for name, tensor in whole.items()}, received)
    assert (shared["alias"][0], shared["w"][0]) == (50, 1)


def test_untied_tensors_of_a_torch_module_may_train_alike():
    heads = nn.ModuleDict({"shared": nn.Linear(1, 3), "personal": nn.Linear(1, 3)})
    ours = torch_learner(heads)
    received = {name: tensor.copy() for name, tensor in ours.initial_model().items()}
    trained = received | dict.fromkeys(("shared.bias", "personal.bias"), np.float32([1, 2, 3]))
    assert list(shared_of(sharing_of(ours, "personal.*"), trained, received)) == [
        "shared.weight",
        "shared.bias",
    ]
