import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from fedkeel.process import importing_for_good

pytest_plugins = ["tests.slow"]
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite(
    "tests.builders",
    "tests.cluster.kube",
    "tests.cluster.undisturbed",
    "tests.faults.rig",
    "tests.faults.kills",
    "tests.reconciler.world",
)
# With no endpoint and no key, an S3 client would ask the machine's metadata service, and then Amazon.
os.environ |= {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
}
# The tests start many processes, each of which would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# They would also spend much of their short lives on idle threads, and kubectl on collecting garbage.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "GOMAXPROCS": "1", "GOGC": "400"}


@pytest.fixture(scope="session", autouse=True)
def config_home(tmp_path_factory):
    """`fedkeel join` keeps signing keys in the user's configuration folder, so the tests get another."""
    folder = tmp_path_factory.mktemp("config")
    # The tests that install the package still need the user's package index.
    (folder / "pip").symlink_to(Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "pip"))
    os.environ["XDG_CONFIG_HOME"] = str(folder)


def pytest_addoption(parser):
    parser.addoption(
        "--cluster", action="store_true", help="install the chart in KUBECONFIG's cluster and test it"
    )
    parser.addoption("--slow", action="store_true", help="add the slow tests whose inputs have not changed")
    parser.addoption("--rewrite-scenarios", action="store_true", help="write the scripts' output anew")
    parser.addoption("--heavy", action="store_true", help="add the tests that need 20 GB or many minutes")


def pytest_sessionstart(session):
    """The chart is installed once, for all of xdist's workers."""
    config = session.config
    if config.getoption("--cluster") and not hasattr(config, "workerinput"):
        from tests.cluster.kube import installed_chart

        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(installed_chart())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing_for_good():
        return (yield)
