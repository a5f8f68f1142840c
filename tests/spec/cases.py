"""Cases that both the loader and a real API server are held to."""

import json

import yaml

from tests.builders import manifest

CLEAN = yaml.safe_dump(manifest(learner={"config": {"city": "Zürich"}}), allow_unicode=True)
_WINDOWS = CLEAN.replace("\n", "\r\n")
_JSON = json.dumps(yaml.safe_load(CLEAN), indent="\t")
_CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n"

SAVED_FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": _WINDOWS.encode(),
    "powershell": _WINDOWS.encode("utf-16"),
    "big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "documents": f"---\n# note\n---\n{_CONFIG_MAP}---\n{CLEAN}---\n".encode(),
    "json": _JSON.encode(),
    "json from powershell": _JSON.replace("\n", "\r\n").encode("utf-16"),
    "nulls": CLEAN.replace("rounds: 2", "rounds: 2.0\n  seed:\n  evaluation: ~").encode(),
    "no last newline": CLEAN.rstrip().encode(),
}

_BOMB = ", ".join(f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 10))
BAD_FILES = {
    "tabs": (CLEAN.replace("  rounds", "\trounds"), "indent with spaces"),
    "no-break space": (CLEAN.replace("rounds: ", "rounds:\u00a0") + "  seed: 1\n", "has a no-break space"),
    "unclosed quote": (CLEAN.replace("Zürich", "'Zürich"), "not valid YAML"),
    "nan": (CLEAN.replace("Zürich", ".nan"), "spec.learner.config.city: JSON cannot hold nan"),
    "half a character": (CLEAN.replace("Zürich", r'"\ud800"'), "spec.learner.config.city: JSON cannot hold"),
    "wrong tag": (CLEAN.replace("Zürich", "!!timestamp a"), "does not fit its !!tag"),
    "list as key": (CLEAN.replace("Zürich", "{[a]: 1}"), "a key must be text"),
    "unknown alias": (CLEAN.replace("Zürich", "*absent"), "undefined alias"),
    "own alias": (CLEAN.replace("Zürich", "&a [*a]"), "once aliases are expanded"),
    "multiplying aliases": (CLEAN.replace("Zürich", f"[&a0 x, {_BOMB}]"), "values once aliases are expanded"),
    "aliases of long text": (
        CLEAN.replace("Zürich", f"[&a {'x' * 2**20}{', *a' * 4}]"),
        "3 MiB once aliases are expanded",
    ),
    "deep": (CLEAN.replace("Zürich", "[" * 20_000 + "]" * 20_000), "nests deeper than the limit of 64"),
    "large": (CLEAN.replace("Zürich", "x" * 2**22), "larger than the limit of 3 MiB"),
    "large as JSON": (CLEAN.replace("Zürich", '"' + r"\0" * 2**19 + '"'), "put paths in config, not data"),
}


def group(fraction, task):
    return {"name": task.lower(), "fraction": fraction, "tasks": [task]}


def masked(section=None, **options):
    return manifest(**{"sites": "abc", "secureAggregation": section or {}} | options)


def of_consortium(name="test", sites=None, learner=None, **spec):
    """A manifest for the consortium `hospitals`, with no code and no sites unless they are given."""
    document = manifest(name, sites or (), **{"consortium": "hospitals"} | spec)
    document["spec"]["learner"] = {"name": "counter"} | (learner or {})
    if not sites:
        del document["spec"]["collaborators"]
    return document


def member(name, **entry):
    return {"name": name, "external": True, **entry}


_CODE = {"entrypoint": "learners:Counter"}
_PRIVACY = {"mode": "Central", "clipNorm": 1, "noiseMultiplier": 1}
_EVALUATE = {"type": "Evaluate"}
_CUSTOM = {"type": "Custom", "entrypoint": "mine:fit"}
_TREES = {"type": "BoostedTrees", "trees": {"target": "ill"}}
_HOLDOUT = {"name": "holdout", "tasks": ["Evaluate"]}
EDGE_MANIFESTS = {
    "a consortium with no sites and no code": of_consortium(),
    "a consortium whose members may be enough to mask": of_consortium(secureAggregation={"minSites": 5}),
    "a consortium whose members may be enough for the rest": of_consortium(
        sites=[{"name": "here", "tasks": ["Train"]}],
        learner=_CODE,
        aggregation={"method": "Krum", "byzantine": 1},
        participation={"minResults": 4, "groups": [group(0.2, "Evaluate")]},
        evaluation={"crossSite": True, "patience": 1, "locallyTuned": True},
    ),
    "a consortium that evaluates": of_consortium(workflow=_EVALUATE),
    "chosen members": of_consortium(sites=[member("a", config={"x": 1}), member("b", tasks=["Evaluate"])]),
    "masks with nothing set": masked(),
    "masks at their lower bounds": masked({"minSites": 3, "maxChange": 1, "abandonRound": 1}, workflow={}),
    "masks at their upper bounds": masked(
        {"minSites": 1000, "maxChange": 2**52}, sites=[{"name": "s", "replicas": 1000}, _HOLDOUT]
    ),
    "masks with what goes with them": masked(
        compression={"download": {"codec": "KC"}},
        learner={"optimizerState": "ContinueLocal"},
        participation={"sampleFraction": 1, "closeAtFraction": 1, "groups": [], "deadlineSeconds": 9},
        privacy=_PRIVACY | {"mode": "Record"},
    ),
    "masked trees": masked(workflow=_TREES),
    "statistics with no rounds": manifest(workflow={"type": "Statistics"}, rounds=None),
    "statistics before training": manifest(statistics={}),
    "trees with numbers and words for class 1": manifest(
        workflow=_TREES | {"trees": {"target": "ill", "positive": [1, "yes"], "learningRate": 1}}
    ),
    "evaluation with no rounds and nobody to train": manifest(
        workflow=_EVALUATE, rounds=None, sites=[{"name": "a", "tasks": ["Evaluate"]}]
    ),
    "a custom workflow with no rounds": manifest(workflow=_CUSTOM, rounds=None),
    "the default workflow spelled out": manifest(workflow={}),
    "privacy": manifest(privacy=_PRIVACY, aggregation={"optimizer": {"name": "Yogi"}}),
    "tracking": manifest(tracking={"mlflow": {"uri": "https://[2001:db8::1]:5000/ml/", "experiment": "é"}}),
    "record privacy with what site privacy rules out": manifest(
        privacy=_PRIVACY | {"mode": "Record", "sampleRate": 0.1, "disclose": ["TrainingMetrics"]},
        aggregation={"method": "Median"},
        learner={"optimizerState": "ContinueGlobal"},
        evaluation={"crossSite": True},
    ),
    "local privacy with a deadline": manifest(
        privacy=_PRIVACY | {"mode": "Local"}, participation={"deadlineSeconds": 9, "minResults": 2}
    ),
    "only outsiders": manifest(
        sites=[{"name": "far", "external": True, "credentialGeneration": 2}],
        aggregator={"externalAddress": "10.0.0.1:65535", "service": {}},
    ),
    "an IPv6 address": manifest(aggregator={"externalAddress": "[2001:db8::1]:7443"}),
    "an IPv6 address in full": manifest(aggregator={"externalAddress": "[2001:0db8:0:0:0:0:0:0001]:1"}),
    "0.29 of 100 is 29": manifest(
        sites=[{"name": "s", "replicas": 100}], participation={"sampleFraction": 0.29, "minResults": 29}
    ),
    "a small group gets one": manifest(
        participation={"groups": [group(0.8, "Train"), group(0.2, "Evaluate")], "deadlineSeconds": 0.5}
    ),
    "Krum, just enough": manifest(
        sites=[{"name": "s", "replicas": 10}, {"name": "holdout", "tasks": ["Evaluate"]}],
        aggregation={"method": "Krum", "byzantine": 1, "selected": 4},
        participation={"sampleFraction": 0.5, "groups": []},
    ),
    "every codec parameter": manifest(
        compression={"upload": {"codec": "SKC", "keep": 1, "clusters": 256}, "download": {"codec": "SCR"}}
    ),
}

BAD_MASKING = {
    "masks for two": (masked(sites=["a", "b", _HOLDOUT]), "needs at least 3 sites with the task Train"),
    "masks for fewer than minSites": (masked({"minSites": 4}), "and at least minSites; add sites"),
    "masks for too many": (masked(sites=[{"name": "s", "replicas": 1000}, "t"]), "for at most 1000 sites"),
    "minSites of two": (masked({"minSites": 2}), "greater than or equal to 3"),
    "maxChange of a million": (masked({"maxChange": 10**6}), "has to be a power of two"),
    "maxChange beyond the words": (masked({"maxChange": 2**53}), f"less than or equal to {2**52}"),
    "masked median": (masked(aggregation={"method": "Median"}), "remove aggregation.method"),
    "masked matrix": (masked(evaluation={"crossSite": True}), "hands it round; remove crossSite"),
    "masked codes": (masked(compression={"upload": {"codec": "KC"}}), "remove compression.upload"),
    "masked optimizer": (masked(learner={"optimizerState": "ContinueGlobal"}), "use Reset or ContinueLocal"),
    "masked sample": (masked(participation={"sampleFraction": 0.9}), "remove sampleFraction"),
    "masked share": (masked(participation={"closeAtFraction": 0.9}), "remove closeAtFraction"),
    "masked groups": (masked(participation={"groups": [group(1, "Train")]}), "remove participation.groups"),
    "giving up a tree": (masked({"abandonRound": 1}, workflow=_TREES), "remove abandonRound"),
    "giving up round 0": (masked({"abandonRound": 0}), "greater than or equal to 1"),
}
"""The API server gives these messages too."""

BAD_MEMBERSHIP = {
    "neither sites nor a consortium": (manifest(collaborators=None), "list the sites, or name a consortium"),
    "a learner's name alone": (manifest(learner={"name": "n"}), "only for a Federation with consortium"),
    "a consortium with no learner's name": (manifest(consortium="c"), "learner.name is required"),
    "a site in the cluster with no code": (of_consortium(sites="a"), "needs learner.entrypoint"),
    "a Service beside the consortium's": (
        of_consortium(aggregator={"service": {}}),
        "remove aggregator.service",
    ),
    "a member with replicas": (of_consortium(sites=[member("a", replicas=2)]), "remove its replicas"),
    "too few chosen members to mask": (
        of_consortium(sites=[member("a"), member("b")], secureAggregation={}),
        "needs at least 3 sites",
    ),
    "too few chosen members for minResults": (
        of_consortium(sites=[member("a")], participation={"minResults": 2}),
        "minResults is more than the sites",
    ),
}
"""The API server gives these messages too."""

OPERATORS_FIELDS = {
    "an address": (of_consortium(aggregator={"externalAddress": "a:1"}), "remove aggregator.externalAddress"),
    "a generation": (of_consortium(sites=[member("a", credentialGeneration=2)]), "revoked in the Consortium"),
}
"""The API server and `fedkeel validate` refuse these. The loader does not, because aggregators get them."""

BAD_MANIFESTS = {
    **BAD_MASKING,
    **BAD_MEMBERSHIP,
    "masks as a switch": (masked(True), "spec.secureAggregation: expected a mapping"),
    "a password for MLflow": (
        manifest(tracking={"mlflow": {"uri": "http://a:b@c"}}),
        "with no user",
    ),
    "MLflow in a folder": (manifest(tracking={"mlflow": {"uri": "./mlruns"}}), "uri has to be an http://"),
    "pins in the federation": (masked({"peers": {}}), "spec.secureAggregation.peers: unknown field"),
    "trees with no rounds": (manifest(workflow=_TREES, rounds=None), "rounds is required for training"),
    "trees with no settings": (manifest(workflow={"type": "BoostedTrees"}), "trees is required with type"),
    "trees for another workflow": (manifest(workflow=_TREES | _EVALUATE), "only for type BoostedTrees"),
    "a class in regression": (
        manifest(
            workflow=_TREES | {"trees": {"target": "ill", "objective": "SquaredError", "positive": [1]}}
        ),
        "positive is only for objective Logistic",
    ),
    "a class that YAML has made a boolean": (
        manifest(workflow=_TREES | {"trees": {"target": "ill", "positive": [True]}}),
        "spec.workflow.trees.positive[0]",
    ),
    "no code": (manifest(learner={"entrypoint": None}), "give either entrypoint"),
    "two kinds of code": (
        manifest(learner={"entrypoint": "a:b", "command": ["c"]}),
        "give either entrypoint",
    ),
    "an empty command": (manifest(learner={"command": []}), "spec.learner.command"),
    "a command in one string": (manifest(learner={"command": "python train.py"}), "spec.learner.command"),
    "a script under Record privacy": (
        manifest(learner={"command": ["c"]}, privacy=_PRIVACY | {"mode": "Record"}),
        "Record privacy needs a TorchLearner",
    ),
    "private statistics": (manifest(statistics={}, privacy=_PRIVACY), "statistics have no noise"),
    "training with no rounds": (manifest(rounds=None), "rounds is required for training"),
    "unknown workflow": (manifest(workflow={"type": "Dream"}), "spec.workflow.type"),
    "custom workflow with no code": (
        manifest(workflow={"type": "Custom"}),
        "entrypoint is required with type Custom",
    ),
    "code for another workflow": (
        manifest(workflow=_CUSTOM | _EVALUATE),
        "entrypoint is only for type Custom",
    ),
    "privacy for questions": (manifest(workflow=_CUSTOM, privacy=_PRIVACY), "for the workflow Train alone"),
    "evaluation with nobody to evaluate": (
        manifest(workflow=_EVALUATE, sites=[{"name": "a", "tasks": ["Train"]}]),
        "needs a site that evaluates",
    ),
    "private median": (
        manifest(privacy=_PRIVACY, aggregation={"method": "Median"}),
        "for WeightedMean alone",
    ),
    "private buffers": (
        manifest(privacy=_PRIVACY, aggregation={"buffers": "Combine"}),
        "no noise to buffers",
    ),
    "private shared optimizer": (
        manifest(privacy=_PRIVACY, learner={"optimizerState": "ContinueGlobal"}),
        "no noise to optimizer state",
    ),
    "private matrix": (manifest(privacy=_PRIVACY, evaluation={"crossSite": True}), "models with no noise"),
    "private deadline": (manifest(privacy=_PRIVACY, participation={"deadlineSeconds": 9}), "remove deadline"),
    "private share": (manifest(privacy=_PRIVACY, participation={"closeAtFraction": 0.5}), "remove deadline"),
    "private quorum": (manifest(privacy=_PRIVACY, participation={"minResults": 2}), "remove minResults"),
    "sampled records of a site": (manifest(privacy=_PRIVACY | {"sampleRate": 0.1}), "are for mode Record"),
    "disclosures of a site": (manifest(privacy=_PRIVACY | {"disclose": []}), "are for mode Record"),
    "no noise": (manifest(privacy=_PRIVACY | {"noiseMultiplier": 0}), "spec.privacy.noiseMultiplier"),
    "pods for an entrypoint": (manifest(sites=[{"name": "a", "pods": 2}]), "needs learner.command"),
    "one pod for an entrypoint": (manifest(sites=[{"name": "a", "pods": 1}]), "needs learner.command"),
    "pods elsewhere": (
        manifest(sites=[{"name": "a", "external": True, "pods": 1}]),
        "pods is only for a site in the cluster",
    ),
    "revoking a pod": (manifest(sites=[{"name": "a", "credentialGeneration": 2}]), "only for a site with"),
    "a URL as address": (
        manifest(aggregator={"externalAddress": "https://fl:443"}),
        "such as fl.example.org:443",
    ),
    "IPv6 without brackets": (
        manifest(aggregator={"externalAddress": "2001:db8::1:443"}),
        "[2001:db8::1]:443",
    ),
    "IPv6 with two gaps": (manifest(aggregator={"externalAddress": "[2001::8::1]:443"}), "no IPv6 address"),
    "IPv4 dressed as IPv6": (
        manifest(aggregator={"externalAddress": "[::ffff:a00:1]:443"}),
        "no IPv6 address",
    ),
    "zero rounds": (manifest(rounds=0), "spec.rounds: expected greater than or equal to 1; got 0"),
    "rounds as text": (manifest(rounds="3"), 'spec.rounds: expected a valid integer; got "3"'),
    "misspelt field": (manifest(learner={"learningrate": 1}), "did you mean learningRate?"),
    "negative rate": (manifest(learner={"learningRate": -1}), "spec.learner.learningRate: expected greater"),
    "file as entrypoint": (manifest(learner={"entrypoint": "digits.py"}), "expected module:callable"),
    "config as list": (manifest(learner={"config": [1]}), "spec.learner.config: expected a mapping"),
    "no sites": (manifest(sites=[]), "spec.collaborators: List should have at least 1 item"),
    "capital in a site": (manifest(sites=["Zurich"]), "spec.collaborators[0].name: expected lower-case"),
    "same site twice": (manifest(sites=["a", "a"]), "'a': two sites have the same name"),
    "replica clash": (
        manifest(sites=[{"name": "s", "replicas": 2}, "s-1"]),
        "'s-1': two sites have the same",
    ),
    "long replica name": (manifest(sites=[{"name": "s" * 59, "replicas": 2}]), "at most 58 characters"),
    "too many sites": (manifest(sites=[{"name": "s", "replicas": 10_000}, "t"]), "at most 10000 sites"),
    "unknown goal": (
        manifest(evaluation={"best": {"metric": "f1", "goal": "max"}}),
        "'Maximize' or 'Minimize'",
    ),
    "size with no unit": (manifest(storage={"size": "10"}), "a size with a unit"),
    "Krum, few sites": (
        manifest(sites="abcd", aggregation={"method": "Krum", "byzantine": 1}),
        "2*byzantine + 3 sites",
    ),
    "Krum, all selected": (
        manifest(
            sites=[{"name": "s", "replicas": 5}],
            aggregation={"method": "Krum", "byzantine": 1, "selected": 5},
        ),
        "selected + byzantine",
    ),
    "trim of half": (
        manifest(aggregation={"method": "TrimmedMean", "trimFraction": 0.5}),
        "would leave nothing",
    ),
    "no trim": (
        manifest(aggregation={"method": "TrimmedMean"}),
        "trimFraction is required with method TrimmedMean",
    ),
    "a paper's name": (manifest(aggregation={"method": "FedAvg"}), "it is WeightedMean, the default"),
    "another method's": (manifest(aggregation={"entrypoint": "a:b"}), "entrypoint is only for method Custom"),
    "another optimizer's": (
        manifest(aggregation={"optimizer": {"name": "Adagrad", "beta2": 0.9}}),
        "spec.aggregation.optimizer: beta2 is only for name Adam or Yogi",
    ),
    "momentum of 1": (manifest(aggregation={"optimizer": {"momentum": 1}}), "expected less than 1"),
    "schedule, no rate": (manifest(learner={"schedule": {"warmupRounds": 2}}), "needs a learningRate"),
    "growing rate": (
        manifest(learner={"learningRate": 1, "schedule": {"decay": "Exponential", "rate": 2}}),
        "would grow without bound",
    ),
    "Krum, few sampled": (
        manifest(
            sites="abcdef",
            aggregation={"method": "Krum", "byzantine": 1},
            participation={"sampleFraction": 0.8},
        ),
        "needed: 5; training in each round: 4",
    ),
    "another codec's": (
        manifest(compression={"upload": {"codec": "EDEN", "keep": 0.1}}),
        "spec.compression.upload: keep is only for codec STC or SKC",
    ),
    "a parameter, no codec": (manifest(compression={"download": {"bits": 4}}), "bits is only for codec EDEN"),
    "nine bits": (manifest(compression={"upload": {"codec": "EDEN", "bits": 9}}), "less than or equal to 8"),
    "keep nothing": (manifest(compression={"upload": {"codec": "STC", "keep": 0}}), "greater than 0"),
    "no tasks": (manifest(sites=["a", {"name": "b", "tasks": []}]), "tasks: List should have at least 1"),
    "a task twice": (manifest(sites=[{"name": "a", "tasks": ["Train", "Train"]}]), "listed twice"),
    "no trainer": (manifest(sites=[{"name": "a", "tasks": ["Evaluate"]}]), "no site would train"),
    "testers only": (manifest(participation={"groups": [group(1, "Evaluate")]}), "no site would train"),
    "minResults, few sites": (
        manifest(participation={"minResults": 3}),
        "needed: 3; training in each round: 2",
    ),
    "minResults, testers": (
        manifest(participation={"minResults": 2, "groups": [group(0.2, "Evaluate")]}),
        "minResults is more than the sites that train",
    ),
    "groups over 1": (
        manifest(participation={"groups": [group(0.6, "Train"), group(0.6, "Evaluate")]}),
        "add up to more than 1",
    ),
    "more groups than sites": (
        manifest(sites="a", participation={"groups": [group(0.5, "Train"), group(0.5, "Evaluate")]}),
        "the groups need more sites",
    ),
    "a group twice": (manifest(participation={"groups": [group(0.5, "Train")] * 2}), "the same name"),
    "patience, no scores": (
        manifest(sites=[{"name": "a", "tasks": ["Train"]}], evaluation={"patience": 1}),
        "needs a site that evaluates",
    ),
    "patience, all dealt to train": (
        manifest(participation={"groups": [group(1, "Train")]}, evaluation={"patience": 1}),
        "needs a site that evaluates",
    ),
    "locallyTuned, tasks apart": (
        manifest(
            sites=[{"name": task.lower(), "tasks": [task]} for task in ("Train", "Evaluate")],
            evaluation={"locallyTuned": True},
        ),
        "needs a site that both trains and evaluates",
    ),
    "unknown optimizer state": (manifest(learner={"optimizerState": "Keep"}), "'ContinueLocal' or"),
    "one pattern, no list": (manifest(learner={"localTensors": "*.norm.*"}), "localTensors: expected a"),
    "huge matrix": (
        manifest(sites=[{"name": "s", "replicas": 257}], evaluation={"crossSite": True}),
        "at most 256 sites",
    ),
    "unknown scheme": (manifest(initialModel={"url": "ftp://models/start"}), "use a path, or a URL"),
    "two places": (manifest(storage={"size": "1Gi", "url": "s3://b"}), "spec.storage: give only one of"),
    "deleting another's claim": (
        manifest(storage={"existingClaim": "c", "reclaimPolicy": "Delete"}),
        "only for a claim that fedkeel makes",
    ),
    "a folder as url": (manifest(storage={"url": "/data"}), "spec.storage.url: expected s3://"),
    "negative ttl": (manifest(ttlSecondsAfterFinished=-1), "spec.ttlSecondsAfterFinished: expected greater"),
    "long name": (manifest(name="f" * 64), "metadata.name: String should have at most 63 characters"),
}

YAML_SCALARS = {
    "1e-3": 0.001,
    "1.0": 1,
    "010": 8,
    "0x1F": 31,
    "1_000": 1000,
    "n": False,
    "on": True,
    "2024-01-31": "2024-01-31",
    "1:30": "1:30",
    "{n: 1, 2: x}": {"false": 1, "2": "x"},
    "{a: &base {p: 1}, b: {<<: *base, q: 2}}": {"a": {"p": 1}, "b": {"p": 1, "q": 2}},
}
