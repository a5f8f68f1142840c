"""`fedkeel init --from-flower` on real apps. Each call starts a process, so it serves several claims."""

import pytest
import yaml
from safetensors.numpy import load_file

from fedkeel.spec.loader import load_federation
from tests.flower_import_app import START, write_app
from tests.local.test_init import fedkeel

IMPORTER = "runtime/fedkeel/learning/flower_import/*.py"


@pytest.fixture
def app(tmp_path):
    return tmp_path / "my app é"


def test_an_app_becomes_a_project_and_its_own_files_stay(app, tmp_path):
    main = """
        class Logged(FedProx):
            def start(self, grid, initial_arrays, num_rounds=2, **others):
                raise AssertionError("the strategy has started")

        try:
            Logged(proximal_mu=0.1).start(grid, ARRAYS, evaluate_fn=print, timeout=np.int64(60))
        finally:
            open("trained.npy", "w").close()
    """
    write_app(app, main)
    (app / "trained.npy").write_text("precious")
    said = fedkeel("init", tmp_path / "mine", "--from-flower", app)

    spec = load_federation(tmp_path / "mine/federation.yaml").spec
    assert spec.rounds == 2
    assert spec.participation.deadline_seconds == 60
    assert spec.collaborators[0].replicas == 5
    assert spec.learner.config == {
        "rounds": 3,
        "pull.strength": 0.5,
        "label": "1e3",
        "flower": {"trainConfig": {"proximal-mu": 0.1}},
    }
    assert spec.aggregator.image == spec.learner.image
    assert load_file(tmp_path / "mine" / spec.initial_model.url)["z"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (tmp_path / "mine/drift/client.py").read_text() == (app / "drift/client.py").read_text()
    requirements = (tmp_path / "mine/requirements.txt").read_text().splitlines()
    assert requirements[1:] == ["flwr>=1.42", "flwr-datasets", "numpy>=2"]
    assert (app / "trained.npy").read_text() == "precious"
    for note in (
        "Logged.start does not run",
        "evaluate_fn (print)",
        "server.py, from line 20",
        "trained.npy",
    ):
        assert note in said
        assert note in (tmp_path / "mine/federation.yaml").read_text()


def test_an_app_is_imported_in_place_but_nothing_is_overwritten(app):
    write_app(app)
    (app / "Dockerfile").write_text("mine")
    assert "has Dockerfile already" in fedkeel("init", app, "--from-flower", app, expect=2)
    assert sorted(path.name for path in app.iterdir()) == ["Dockerfile", "drift", "pyproject.toml"]
    (app / "Dockerfile").unlink()
    said = fedkeel("init", app, "--from-flower", app)
    assert "Not carried over" not in said
    assert "fedkeel run federation.yaml" in said


def test_an_older_app_keeps_its_privacy_and_its_masking(app):
    server = """
import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    plain = FedAvg(initial_parameters=ndarrays_to_parameters([np.ones(2)]))
    strategy = DifferentialPrivacyClientSideFixedClipping(plain, 1.5, 0.5, 5)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=4), strategy))
"""
    client = """
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

app = ClientApp(client_fn=lambda context: None, mods=[secaggplus_mod])
"""
    said = fedkeel("init", app, "--from-flower", write_app(app, server=server, client=client))
    spec = load_federation(app / "federation.yaml").spec
    assert (spec.privacy.mode, spec.privacy.clip_norm, spec.privacy.noise_multiplier) == ("Central", 0.5, 1.5)
    assert spec.secure_aggregation
    assert list(load_file(app / "initial.safetensors")) == ["00000"]
    assert "The sites will not start" in said
    assert "secaggplus_mod" in said


@pytest.mark.slow(IMPORTER)
def test_a_server_fn_without_a_model_leaves_that_to_the_sites(app):
    server = """
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedTrimmedAvg
from flwr.serverapp import ServerApp

def server_fn(context):
    strategy = FedTrimmedAvg(beta=0.25, on_fit_config_fn=lambda round: {"rate": 0.1 / round, "epochs": 2})
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=7))

app = ServerApp(server_fn=server_fn)

@app.lifespan()
def lifespan(context):
    yield
"""
    said = fedkeel("init", app, "--from-flower", write_app(app, server=server))
    spec = load_federation(app / "federation.yaml").spec
    assert spec.rounds == 7
    assert spec.aggregation.trim_fraction == 0.25
    assert spec.initial_model is None
    assert spec.learner.config["flower"] == {"trainConfig": {"rate": 0.1, "epochs": 2}}
    assert "on_fit_config_fn changes rate from round to round" in said
    assert "lifespan does not run" in said


@pytest.mark.slow(IMPORTER)
def test_a_manifest_that_needs_a_decision_says_so(app):
    main = """
        strategy = DifferentialPrivacyServerSideAdaptiveClipping(FedAvg(), 1.0, 5, clipped_count_stddev=9)
        strategy.start(grid, ARRAYS)
    """
    said = fedkeel("init", app, "--from-flower", write_app(app, main))
    assert "spec.privacy.clipNorm: is required" in said
    assert "To train" not in said


@pytest.mark.slow(IMPORTER)
def test_a_strategy_in_a_loop_is_named(app):
    main = "for _ in list(grid.get_node_ids()):\n    FedAvg().start(grid, ARRAYS)"
    said = fedkeel("init", app, "--from-flower", write_app(app, main))
    assert "starts its strategy in a loop" in said
    assert "counted its nodes" in said
    assert yaml.safe_load((app / "federation.yaml").read_text())["spec"]["rounds"] == 3


@pytest.mark.slow(IMPORTER)
@pytest.mark.parametrize(
    ("main", "complaint"),
    [
        ("pass", "returned without starting a strategy"),
        (f"grid.send_and_receive([])\n{START}", "sends messages of its own"),
        ("while len(grid.get_node_ids()) < 9: pass", "waits for more than 5 nodes"),
        ("from flwr.app import Gone", "written for another Flower"),
        ("import not_installed", "install the app's dependencies"),
        ("context.run_config['lacking']", 'server.py", line 12'),
        ("import os; os._exit(7)", "ended with code 7"),
        ("FedAvg().start(grid, ArrayRecord())", "initial_arrays is empty"),
        ("FedAvg().start(grid, ArrayRecord([np.ones(2, complex)]))", "Error: tensor '0'"),
        ("FedXgbBagging().start(grid, ARRAYS)", "BoostedTrees"),
    ],
)
def test_an_app_that_cannot_be_imported_is_explained_and_nothing_is_written(app, tmp_path, main, complaint):
    assert complaint in fedkeel("init", tmp_path / "mine", "--from-flower", write_app(app, main), expect=2)
    assert not (tmp_path / "mine").exists()


def test_the_app_is_the_learner(tmp_path):
    assert "remove --learner" in fedkeel("init", "x", "--from-flower", tmp_path, "--learner=numpy", expect=2)
