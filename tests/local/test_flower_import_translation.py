"""Strategies are translated in this process. Those with a counterpart are compared with Flower's own runs."""

import json
import runpy
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.server import strategy as older
from flwr.serverapp import strategy as flower

from fedkeel.learning.flower_import import MODEL_FILE
from fedkeel.learning.flower_import.app_folder import read_app_folder
from fedkeel.learning.flower_import.interception import IdleGrid, Start
from fedkeel.learning.flower_import.translation import translate
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.storage.tensor_files import write_tensors
from tests.builders import manifest
from tests.flower_import_app import write_app

# Flower names its kind of pattern in a way that pathspec warns of, once for each pattern.
pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern")

MODEL = {"z": np.arange(6.0).reshape(2, 3), "a": np.ones(4)}
ROWS = {"weighted_by_key": "rows", "fraction_evaluate": 0.0}


@pytest.fixture
def app(project):
    return read_app_folder(write_app(project.folder))


def client_of(app):
    return runpy.run_path(app.folder / "drift/client.py")["app"]


def draft(app, strategy, **arguments):
    arguments = {"rounds": 3, "train_config": {"rate": 0.9}} | arguments
    made = translate(app, client_of(app), Start(strategy, MODEL, **arguments))
    document = manifest() | {"spec": made.spec}
    return SimpleNamespace(
        document=document, load=lambda: parse_federation(document).spec, notes="\n".join(made.notes)
    )


class DirectGrid(IdleGrid):
    """A Grid that calls the ClientApp for each message."""

    def __init__(self, app):
        super().__init__(app.supernodes)
        self._app = app

    def get_node_ids(self):
        return range(2, 2 + self._app.supernodes)

    def send_and_receive(self, messages, timeout=None):
        for message in messages:
            node = message.metadata.dst_node_id
            context = Context(1, node, {"partition-id": node - 2}, RecordDict(), self._app.run_config)
            yield client_of(self._app)(message, context)


def both_models(app, project, strategy, rounds):
    """Train with the manifest made from the strategy, and then with the strategy itself."""
    made = draft(app, deepcopy(strategy), rounds=rounds)
    (project.folder / "federation.yaml").write_text(json.dumps(made.document))
    write_tensors(project.folder / MODEL_FILE, MODEL, ("source", "test"))
    project.play()
    arrays = ArrayRecord({name: Array(values) for name, values in MODEL.items()})
    result = strategy.start(DirectGrid(app), arrays, rounds, train_config=ConfigRecord({"rate": 0.9}))
    return project.model(), {name: array.numpy() for name, array in result.arrays.items()}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FedAvg", {}),
        ("FedAvgM", {"server_learning_rate": 0.7, "server_momentum": 0.6}),
        ("FedAdagrad", {}),
        ("FedYogi", {"beta_1": 0.8, "beta_2": 0.9, "tau": 0.01}),
        ("FedMedian", {}),
        ("FedTrimmedAvg", {}),
        ("Krum", {"num_malicious_nodes": 1}),
        ("MultiKrum", {"num_malicious_nodes": 1, "num_nodes_to_select": 3}),
    ],
)
def test_the_manifest_trains_the_model_that_the_strategy_does(app, project, name, settings):
    ours, flowers = both_models(app, project, getattr(flower, name)(**ROWS, **settings), rounds=3)
    for tensor in MODEL:
        np.testing.assert_allclose(ours[tensor], flowers[tensor], atol=1e-9)


def test_adam_differs_by_what_its_note_says(app, project):
    assert "first step is 1.35 times Flower's" in draft(app, flower.FedAdam(**ROWS)).notes
    ours, flowers = both_models(app, project, flower.FedAdam(**ROWS), rounds=1)
    np.testing.assert_allclose((ours["z"] - MODEL["z"]) / (flowers["z"] - MODEL["z"]), 1.35, atol=0.005)


def test_the_older_strategies_have_other_names_and_defaults(app):
    krum = draft(app, older.Krum(num_malicious_clients=1)).load().aggregation
    assert (krum.byzantine, krum.selected) == (1, 1)
    spec = draft(app, older.FedProx(fraction_fit=0.6, proximal_mu=0.2)).load()
    assert spec.participation.sample_fraction == 0.6
    assert spec.learner.config["flower"] == {"trainConfig": {"proximal_mu": 0.2}}


def test_an_older_config_may_have_the_round_because_sites_get_that_anyway(app):
    made = draft(app, older.FedAvg(on_fit_config_fn=lambda round: {"server_round": round, "epochs": 2}))
    assert made.load().learner.config["flower"] == {"trainConfig": {"epochs": 2}}
    assert made.notes == ""


@pytest.mark.parametrize("key", ["partition-id", "num-partitions"])
def test_a_run_config_that_would_change_how_the_data_is_split_is_pointed_out(app, key):
    assert f"The run config has {key}" in draft(replace(app, run_config={key: 3}), flower.FedAvg()).notes


def test_as_many_sites_train_as_in_flower(app):
    made = draft(app, flower.FedAvg(fraction_train=0.1, min_train_nodes=3))
    assert made.load().participation.sample_fraction == 3 / 5
    assert "Lower it when you add sites" in made.notes


@pytest.mark.parametrize(
    ("strategy", "sites"),
    [
        (flower.FedAvg(fraction_train=0.05), 2),
        (flower.FedAvg(min_available_nodes=7), 7),
        (flower.Krum(num_malicious_nodes=2, fraction_train=0.5), 14),
        (flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(fraction_train=0.2), 1, 1, 20), 100),
    ],
)
def test_an_app_without_a_size_gets_the_sites_that_its_strategy_needs(app, strategy, sites):
    made = draft(replace(app, supernodes=None), strategy)
    assert made.load().collaborators[0].replicas == sites
    assert "gives no num-supernodes" in made.notes


def test_a_strategy_that_skips_a_task_has_no_site_do_it(app):
    assert draft(app, flower.FedAvg(fraction_evaluate=0.0)).load().collaborators[0].tasks == ["Train"]
    assert draft(app, flower.FedAvg(fraction_train=0.0), timeout_seconds=9).load().workflow.type == "Evaluate"


@pytest.mark.parametrize(("believed", "multiplier"), [(5, 1.2), (2, 3.0), (50, 1.2)])
def test_fixed_clipping_never_adds_less_noise_than_flower(app, believed, multiplier):
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedYogi(), 1.2, 0.5, believed)
    spec = draft(app, strategy, timeout_seconds=3600).load()
    assert spec.privacy.clip_norm == 0.5
    assert spec.privacy.noise_multiplier == pytest.approx(multiplier)
    assert spec.aggregation.optimizer.name == "Yogi"


def test_an_accountants_budget_is_kept(app):
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1.2, 0.5, 5)
    config = SimpleNamespace(target_delta=1e-7, max_epsilon=3.0, population_size=5)
    strategy.accountant = SimpleNamespace(config=config, would_exceed=lambda event: False)
    privacy = draft(app, strategy).load().privacy
    assert (privacy.delta, privacy.max_epsilon) == (1e-7, 3.0)


def blur(arrays):
    return [values + np.random.default_rng().laplace(size=values.shape) for values in arrays]


class Blurred(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        return ArrayRecord(blur(arrays.to_numpy_ndarrays())), metrics


class DPWrapper(flower.FedAvg):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


class Phased(flower.FedAvg):
    def __init__(self, phases):
        super().__init__()
        self.phases = phases

    def aggregate_train(self, server_round, replies):
        return self.phases[server_round > 1].aggregate_train(server_round, replies)


@pytest.mark.parametrize("held_as", [list, tuple, lambda phases: dict(enumerate(phases))])
def test_privacy_is_found_in_a_collection_of_strategies(app, held_as):
    private = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1.2, 0.5, 5)
    made = draft(app, Phased(held_as([flower.FedYogi(), private])))
    assert made.load().privacy.noise_multiplier == 1.2
    assert "(Phased, FedYogi, FedAvg). The manifest has the rule and the settings of FedYogi" in made.notes


def test_a_strategy_that_another_merely_holds_does_not_take_its_place(app):
    strategy = flower.FedYogi()
    strategy.spare = flower.FedAvg(fraction_train=0.5)
    spec = draft(app, strategy).load()
    assert spec.aggregation.optimizer.name == "Yogi"
    assert spec.participation.sample_fraction == 1


class Retuned(flower.DifferentialPrivacyServerSideFixedClipping):
    def _add_noise_to_aggregated_arrays(self, aggregated_arrays):
        return ArrayRecord(blur(aggregated_arrays.to_numpy_ndarrays()))


@pytest.mark.parametrize(
    "strategy",
    [
        flower.DifferentialPrivacyClientSideAdaptiveClipping(flower.FedAvg(), 1, 5, clipped_count_stddev=9),
        flower.DifferentialPrivacyServerSideFixedClipping(flower.FedMedian(), 1, 1, 5),
        older.DifferentialPrivacyServerSideAdaptiveClipping(older.FedAvg(), 1, 5, clipped_count_stddev=9),
        older.DPFedAvgFixed(older.FedAvg(), 5, 1),
        Blurred(),
        DPWrapper(flower.FedAvg()),
        Retuned(flower.FedAvg(), 1, 1, 5),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_privacy_with_no_counterpart_gives_a_manifest_that_does_not_run(app, strategy):
    with pytest.raises(ManifestError, match="privacy"):
        draft(app, strategy).load()


@pytest.mark.parametrize("strategy", [flower.Bulyan(), flower.QFedAvg(0.1)], ids=["Bulyan", "QFedAvg"])
def test_a_rule_with_no_counterpart_does_not_become_a_mean(app, strategy):
    with pytest.raises(ManifestError, match="entrypoint"):
        draft(app, strategy).load()


class Tuned(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["rate"] *= 0.5
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, self.normalized(replies))

    def normalized(self, replies):
        return replies


def test_what_is_left_out_is_listed(app):
    strategy = Tuned(fraction_evaluate=0.5, evaluate_metrics_aggr_fn=max, arrayrecord_key="weights")
    made = draft(app, strategy, evaluate_config={"salt": b"x", "folds": [1, 2]})
    assert made.load().learner.config["flower"] == {
        "trainConfig": {"rate": 0.45},
        "evaluateConfig": {"folds": [1, 2]},
        "arraysKey": "weights",
    }
    assert [note.split()[0] for note in made.notes.splitlines()] == [
        "salt",
        "Tuned.configure_train",
        "Tuned.aggregate_train",
        "fraction_evaluate",
        "max",
    ]


class Renaming(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return [Message(RecordDict({"model": arrays, "orders": config}), 1, "train")]


def test_records_that_sites_get_under_other_keys_are_named(app):
    assert "sends the records model, orders. Sites get only arrays and config" in draft(app, Renaming()).notes


class Prepared(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return self.set_up_by_start


def test_a_strategy_that_cannot_be_tried_keeps_the_config_that_it_was_given(app):
    made = draft(app, Prepared())
    assert made.load().learner.config["flower"] == {"trainConfig": {"rate": 0.9}}
    assert "configure_train failed when tried (AttributeError" in made.notes
