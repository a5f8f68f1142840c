"""The digits example, for the local and the cluster suites."""

import runpy
from types import SimpleNamespace

from safetensors.torch import load_file

from fedkeel.spec.loader import load_federation
from tests.builders import ROOT

EXAMPLE = load_federation(ROOT / "examples/digits/federation.yaml")
example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/digits/digits.py")))


def load_network(path):
    network = example.network()
    network.load_state_dict(load_file(path))
    return network.eval()
