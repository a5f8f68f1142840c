"""A test marked `slow(*inputs)` runs until it has passed on this machine with those files as they are now.

Its own file, pyproject.toml and images.lock count among them. With --slow, it runs whatever has passed.
"""

import hashlib
import os
from pathlib import Path

import pytest

_USUAL_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedkeel")
_PASSES = Path(os.environ.get("FEDKEEL_CACHE") or _USUAL_CACHE, "passes")
_PASS = pytest.StashKey()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if marker := item.get_closest_marker("slow"):
            item.stash[_PASS] = _PASSES / _digest(item, marker.args)
    passed = [item for item in items if _PASS in item.stash and item.stash[_PASS].exists()]
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=passed)
        items[:] = [item for item in items if item not in passed]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if _PASS in item.stash and report.when == "call" and report.passed:
        _PASSES.mkdir(parents=True, exist_ok=True)
        item.stash[_PASS].touch()
    elif _PASS in item.stash and report.failed:
        item.stash[_PASS].unlink(missing_ok=True)
    return report


def _digest(item, patterns):
    digest = hashlib.sha256(item.nodeid.encode() + item.path.read_bytes())
    for pattern in ("pyproject.toml", "images.lock", *patterns):
        paths = sorted(filter(Path.is_file, item.config.rootpath.glob(pattern)))
        assert paths, f"{item.nodeid} is marked slow with {pattern}, which matches no file"
        for path in paths:
            digest.update(path.read_bytes())
    return digest.hexdigest()
