"""Cases that both the loader and a real API server are held to."""

from tests.builders import manifest

BAD_MANIFESTS = {
    "no rounds": (manifest(rounds=None), "spec.rounds: is required"),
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
