"""A seed picks the settings and the faults. Its run is held to an undisturbed one."""

import json
import os
import tempfile
from functools import lru_cache
from pathlib import Path

from tests.builders import QUESTIONS, STATEFUL, federation
from tests.simulation.faults import Faults
from tests.simulation.promises import Broken, Results, compare
from tests.simulation.world import World

_SITES = ("north", "south", "west")
_BASE = {**STATEFUL, "sites": _SITES, "rounds": 3}
_UNSCORED = {"entrypoint": "learners:Unscored", "optimizerState": "ContinueGlobal"}
_EVALUATE = {"sites": _SITES, "rounds": None, "workflow": {"type": "Evaluate"}}
CUSTOM = QUESTIONS | {"sites": _SITES, "workflow": {"type": "Custom", "entrypoint": "tests.learners:explore"}}
_TABLES = {"sites": _SITES, "learner": {"entrypoint": "learners:Tabled"}}
_TREES = {"type": "BoostedTrees", "trees": {"target": "ill", "maxDepth": 2, "bins": 4}}
_SECURE = {"secureAggregation": {}}
_MASKED = _BASE | _SECURE | {"compression": {"download": {"codec": "KC"}}}
_OF_FOUR = {
    "sites": (*_SITES, "east"),
    "secureAggregation": {"minSites": 3},
    "participation": {"deadlineSeconds": 4},
}
_PLAIN = (
    _BASE,
    _BASE | {"participation": {"deadlineSeconds": 4}},
    _BASE | {"participation": {"sampleFraction": 0.7}, "evaluation": {"crossSite": True}, "rounds": 2},
    _BASE
    | {
        "learner": STATEFUL["learner"] | {"optimizerState": "ContinueGlobal", "localTensors": ["own"]},
        "aggregation": STATEFUL["aggregation"] | {"method": "Median"},
    },
    # Plain FedAvg has its own ways: fused tensors, pushed models, and one buffer for each site.
    _BASE | {"aggregation": {}, "compression": {}, "learner": _UNSCORED | {"config": {"frozen": 96}}},
    _BASE | {"aggregation": {}, "compression": {}, "participation": {"deadlineSeconds": 4}},
    _BASE
    | {
        "aggregation": {},
        "compression": {},
        "learner": _UNSCORED,
        "participation": {"sampleFraction": 0.4},
        "rounds": 4,
    },
    _EVALUATE | {"learner": {"entrypoint": "learners:Stateful"}},
    CUSTOM,
    CUSTOM | {"participation": {"deadlineSeconds": 4}},
    _TABLES | {"workflow": {"type": "Statistics"}, "rounds": None},
    _TABLES | {"workflow": _TREES, "rounds": 8},
    _TABLES | {"statistics": {}, "rounds": 4},
)
_SHORT_AND_SECURE = (
    _MASKED,
    _MASKED | _OF_FOUR,
    _MASKED
    | {"aggregation": {}, "compression": {}, "learner": STATEFUL["learner"] | {"localTensors": ["own"]}},
    CUSTOM | _SECURE,
)
_LONG_AND_SECURE = (
    _TABLES | _SECURE | {"workflow": {"type": "Statistics"}, "rounds": None},
    _TABLES | _SECURE | {"workflow": _TREES, "rounds": 2},
)
SETTINGS = (*_PLAIN, *_SHORT_AND_SECURE, *_LONG_AND_SECURE)
SECURE_SETTINGS = (*_SHORT_AND_SECURE * 6, *_LONG_AND_SECURE)
"""Statistics and trees have dozens of masked exchanges in a run, so fewer of their runs are needed."""
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def simulate(faults, seed, settings=SETTINGS):
    """Raise Broken, or whatever a process raised."""
    options = settings[seed % len(settings)]
    found = run_once(options, faults)
    if may_be_late := "deadlineSeconds" in options.get("participation", {}):
        # The same sites report in the undisturbed run, because the others' learners fail.
        learner = options["learner"] | {"config": {"sitsOut": found.missed_rounds()}, "maxAttempts": 1}
        # Without any deadline, a custom workflow would need every site.
        options = options | {"participation": {"deadlineSeconds": 4000}, "learner": learner}
    compare(found, undisturbed(json.dumps(options)), may_be_late)


@lru_cache(1024)
def undisturbed(options_json):
    return run_once(json.loads(options_json), Faults(None))


def run_once(options, faults):
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as folder:
        status = World(federation(**options), faults, Path(folder)).run()
        if status.phase != "Succeeded":
            raise Broken(2, f"the run failed: {status.message}")
        return Results.read(Path(folder))
