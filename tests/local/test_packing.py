"""How `fedkeel.run` packs a learner that it is given, and tells whether that has changed."""

import io
import os
import pickle
import subprocess
import sys
import threading

import pytest

from fedkeel.launcher.calling.packing import pack

CELL = """
import enum, functools
from dataclasses import dataclass
import numpy as np
import fedkeel

class Loss(enum.Enum):
    SQUARED = 1

@dataclass
class Settings:
    rate: float = 0.1

SETTINGS = Settings()
COLUMNS = {"age", "sex", "chol", "pain", "slope"}
rows = np.asfortranarray(np.ones((300, 300)))
unused = 1

@functools.cache
def scale(x, by=2):
    return scale(x - 1) if x else by

class Mine(fedkeel.Learner):
    def train(self, model, task):
        return super().train(rows * scale(SETTINGS.rate), [name for name in COLUMNS if name != Loss.SQUARED])
"""


def fingerprint(cell):
    names = {"__name__": "__main__"}
    exec(compile(cell, f"<cell {len(cell)}>", "exec"), names)
    return pack(names["Mine"]).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("class Mine", "# A comment\n\nclass Mine", False),
        ("unused = 1", "unused = 2", False),
        ("rows * scale", "rows + scale", True),
        ("by=2", "by=3", True),
        ("x - 1", "x - 2", True),
        ("Settings()", "Settings(0.2)", True),
        ("SQUARED = 1", "SQUARED = 2", True),
        ('"slope"', '"thal"', True),
        ("np.ones", "np.zeros", True),
    ],
)
def test_the_fingerprint_follows_what_a_learner_does(old, new, matters):
    assert (fingerprint(CELL.replace(old, new)) != fingerprint(CELL)) == matters


def test_the_fingerprint_is_the_same_in_another_process_and_follows_the_users_modules(tmp_path):
    (tmp_path / "nets.py").write_text("from layers import width\ndef net(): return width()")
    cell = "from nets import net" + CELL.replace("rows *", "net() * rows *")
    code = f"{cell}\nfrom {pack.__module__} import pack\nprint(pack(Mine).fingerprint)"

    def in_new_process(width, seed):
        (tmp_path / "layers.py").write_text(f"def width(): return {width}")
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)

    assert in_new_process(1, "1") == in_new_process(1, "2") != in_new_process(2, "1")


@pytest.mark.parametrize(
    ("edited", "matters"),
    [
        ("own_nets/__init__.py", True),
        ("own_nets/deep/net.py", True),
        ("own_nets/sizes.py", True),
        ("own_data.py", True),
        ("beside/own_rows.py", True),
        ("own_nets/unused.py", False),
    ],
)
def test_the_fingerprint_follows_imports_of_values_and_in_functions(tmp_path, monkeypatch, edited, matters):
    files = {
        "own_nets/__init__.py": "",
        "own_nets/deep/net.py": "from ..sizes import WIDTH\ndef rows(): import own_data, not_installed",
        "own_nets/sizes.py": "WIDTH = 1",
        "own_nets/unused.py": "",
        "own_data.py": "import own_rows, own_nets.deep.net",
        "beside/own_rows.py": "def broken(:",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__"}
    exec("def build(site): from own_nets.deep import net", names)

    before = pack(names["build"], tmp_path / "beside").fingerprint
    (tmp_path / edited).write_text(f"{files[edited]}\nWIDTH = 2")
    assert (pack(names["build"], tmp_path / "beside").fingerprint != before) == matters
    assert "own_nets" not in sys.modules


def test_the_fingerprint_follows_a_torch_modules_values_and_not_their_address():
    import torch

    def of_network(seed):
        torch.manual_seed(seed)
        network = torch.nn.Linear(2, 2).bfloat16()
        return network, pack(lambda site: network).fingerprint

    (_, first), (_, second), (_, other) = map(of_network, (0, 0, 1))
    assert first == second != other


def test_a_module_with_a_class_of_its_own_is_imported_like_any_other():
    from torch.backends import cudnn

    file = io.BytesIO(pack(lambda site: cudnn).pickled)
    _, learner = pickle.load(file), pickle.load(file)
    assert learner(None) is cudnn


def test_a_global_that_cannot_be_pickled_is_named():
    names = {"__name__": "__main__", "guard": threading.Lock(), "size": 1}
    exec("def helper(): return guard, size\ndef build(site): return helper()", names)
    with pytest.raises(TypeError, match="refers to the global 'guard', which cannot be copied"):
        pack(names["build"])
