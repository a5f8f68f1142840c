"""One run on an MLflow server: finding or creating it, and writing to it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from fedkeel.tracking.client import Client, Trouble

MAX_METRICS = 999
"""MLflow takes 1000 entries in a request, and one of them is a tag."""
_MAX_TEXTS = 25
"""MLflow takes 100 parameters or tags in a request, but that many long ones would pass its megabyte."""
_IDENTITY = "fedkeel.id"


class MlflowRun:
    """A run on the server. Its attributes are what the server is known to have."""

    def __init__(self, client: Client, found: Mapping[str, Any]) -> None:
        self._client = client
        self.id: str = found["info"]["run_id"]
        self.artifact_uri: str = found["info"]["artifact_uri"]
        self.status: str = found["info"]["status"]
        self.tags = _as_dict(found["data"].get("tags", ()))
        self.parameters = _as_dict(found["data"].get("params", ()))

    @classmethod
    def open(cls, client: Client, experiment: str, identity: str, name: str, start_ms: int) -> Self:
        """Find the run with this identity, which is a hexadecimal digest, or else create it.

        The identity is a tag that the run has from its creation, so no crash can lose track of a run.
        """
        experiment_id = _open_experiment(client, experiment)
        found = client.post(
            "runs/search", experiment_ids=[experiment_id], filter=f"tags.`{_IDENTITY}` = '{identity}'"
        )
        if runs := found.get("runs"):
            # There is a second run only if a request to create one was carried out long after it timed out.
            return cls(client, max(runs, key=lambda run: len(run["data"]["tags"])))
        tags = _as_entries({_IDENTITY: identity})
        created = client.post(
            "runs/create", experiment_id=experiment_id, run_name=name, start_time=start_ms, tags=tags
        )
        return cls(client, created["run"])

    def add_metrics(self, metrics: Sequence[Mapping[str, Any]], tags: Mapping[str, str]) -> None:
        """Send at most MAX_METRICS metrics and one tag. MLflow stores the tag only after the metrics."""
        self._client.post("runs/log-batch", run_id=self.id, metrics=metrics, tags=_as_entries(tags))
        self.tags |= tags

    def add_parameters(self, parameters: Mapping[str, str]) -> None:
        """Send the parameters that the run lacks. MLflow lets none change."""
        self._send("params", {key: text for key, text in parameters.items() if key not in self.parameters})
        self.parameters = {**parameters, **self.parameters}

    def set_tags(self, tags: Mapping[str, str]) -> None:
        self._send("tags", {key: text for key, text in tags.items() if self.tags.get(key) != text})
        self.tags |= tags

    def set_status(self, status: str, **fields: int) -> None:
        self._client.post("runs/update", run_id=self.id, status=status, **fields)
        self.status = status

    def _send(self, kind: str, texts: Mapping[str, str]) -> None:
        entries = _as_entries(texts)
        for start in range(0, len(entries), _MAX_TEXTS):
            self._client.post("runs/log-batch", run_id=self.id, **{kind: entries[start : start + _MAX_TEXTS]})


def _open_experiment(client: Client, name: str) -> str:
    """Return the experiment's id. If another run creates it at the same moment, the next attempt finds it."""
    try:
        experiment = client.get("experiments/get-by-name", experiment_name=name)["experiment"]
    except Trouble as trouble:
        if trouble.code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return str(client.post("experiments/create", name=name)["experiment_id"])
    if experiment["lifecycle_stage"] != "active":
        raise Trouble(
            f"has the experiment {name!r} among its deleted ones; "
            "restore it, or name another in spec.tracking.mlflow.experiment"
        )
    return str(experiment["experiment_id"])


def _as_dict(entries: Iterable[Mapping[str, str]]) -> dict[str, str]:
    return {entry["key"]: entry.get("value", "") for entry in entries}


def _as_entries(texts: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": text} for key, text in texts.items()]
