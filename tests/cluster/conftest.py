import pytest

from tests.cluster.kube import installed_chart, restricted_namespace


@pytest.fixture(scope="session", autouse=True)
def system(request):
    """The operator's namespace."""
    if not request.config.getoption("--cluster"):
        pytest.skip("needs a cluster: see docs/development.md")
    with installed_chart() as namespace:
        yield namespace


@pytest.fixture
def namespace(system):
    with restricted_namespace() as namespace:
        yield namespace
        # pytest shows these only for a test that failed.
        print(namespace.kubectl("get", "federations,jobs,pods,events", "--output=wide").stdout)
        print(namespace.kubectl("logs", "--selector=fedkeel.io/federation", "--prefix", check=False).stdout)
        print(system.kubectl("logs", "deployment/fedkeel-test-operator", "--tail=40", check=False).stdout)
