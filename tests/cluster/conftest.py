import fcntl
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.kube import SYSTEM, Namespace, restricted_namespace


@pytest.fixture(scope="session", autouse=True)
def system(request):
    """The operator's namespace."""
    if not request.config.getoption("--cluster"):
        pytest.skip("needs a cluster: see docs/development.md")
    return Namespace(SYSTEM)


@pytest.fixture(autouse=True)
def turn(request):
    """A test that disturbs the operator waits until it is alone, and the others queue behind it."""
    with Path(__file__).open() as queue, Path(__file__).with_name("kube.py").open() as operator:
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(operator, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def second_node():
    """The tests that use the second node take turns, because one of them kills it."""
    with Path(__file__).with_name("nodes.py").open() as node:
        fcntl.flock(node, fcntl.LOCK_EX)
        yield


@pytest.fixture
def namespace(request, system):
    with restricted_namespace() as namespace:
        failures = request.session.testsfailed
        yield namespace
        if request.session.testsfailed == failures:
            return
        print(namespace.kubectl("get", "consortiums,federations,jobs,pods,events", "--output=wide").stdout)
        print(namespace.kubectl("logs", "--selector=fedkeel.io/federation", "--prefix", check=False).stdout)
        print(namespace.kubectl("logs", "--selector=app.kubernetes.io/component=gateway", check=False).stdout)
        print(system.kubectl("logs", "deployment/fedkeel-test-operator", "--tail=40", check=False).stdout)
