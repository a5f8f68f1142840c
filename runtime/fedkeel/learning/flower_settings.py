"""Splits a site's config into a ClientApp's run config, and what a Flower strategy would send to the app."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord

from fedkeel.usercode import BadEntrypoint

_RESERVED_KEY = "flower"
_FIELD = f"spec.learner.config.{_RESERVED_KEY}"
_DEFAULTS: dict[str, Any] = {
    "trainConfig": {},
    "evaluateConfig": {},
    "arraysKey": "arrays",
    "configKey": "config",
    "weightKey": "num-examples",
}


@dataclass(frozen=True)
class AppSettings:
    """The run config, and the arguments of Flower's FedAvg that decide what its messages hold."""

    run_config: dict[str, Any]
    train_config: dict[str, Any]
    evaluate_config: dict[str, Any]
    arrays_key: str
    config_key: str
    weight_key: str


def read_settings(config: Mapping[str, Any]) -> AppSettings:
    """Return the settings in a site's config, or raise BadEntrypoint."""
    run_config = dict(config)
    given = run_config.pop(_RESERVED_KEY, {})
    known = ", ".join(_DEFAULTS)
    if not isinstance(given, dict):
        raise BadEntrypoint(f"{_FIELD} is {given!r:.60}; for a ClientApp, make it a mapping of {known}")
    if unknown := sorted(given.keys() - _DEFAULTS.keys()):
        raise BadEntrypoint(f"{_FIELD} has the unknown key {unknown[0]!r:.60}; its keys are {known}")
    values = _DEFAULTS | given
    settings = AppSettings(
        run_config=_flattened(run_config),
        train_config=_checked_config(values, "trainConfig"),
        evaluate_config=_checked_config(values, "evaluateConfig"),
        arrays_key=_checked_key(values, "arraysKey"),
        config_key=_checked_key(values, "configKey"),
        weight_key=_checked_key(values, "weightKey"),
    )
    if settings.arrays_key == settings.config_key:
        raise BadEntrypoint(f"{_FIELD} has the same arraysKey and configKey; give each record its own key")
    return settings


def _flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join nested keys with dots, as Flower does with the tables of pyproject.toml."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _checked_config(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    config = values[name]
    if not isinstance(config, dict):
        raise BadEntrypoint(f"{_FIELD}.{name} is {config!r:.60}; make it a mapping")
    config = {key: _with_floats_restored(value) for key, value in config.items()}
    config = {key: _of_one_type(value) for key, value in config.items()}
    for key, value in config.items():
        try:
            ConfigRecord({key: value})
        except TypeError:
            raise BadEntrypoint(
                f"{_FIELD}.{name}.{key} is {value!r:.60}, which a ConfigRecord cannot hold; "
                "use a number, a string, a boolean, or a list of one of those types"
            ) from None
    return config


def _with_floats_restored(value: Any) -> Any:
    """A manifest reads [0.5, 1.0] as [0.5, 1], and a ConfigRecord refuses a list of two types."""
    if isinstance(value, list) and set(map(type, value)) == {int, float}:
        return list(map(float, value))
    return value


def _of_one_type(value: Any) -> Any:
    """Make floats of a list that mixes ints and floats. A manifest reads [1.0, 0.5] as [1, 0.5]."""
    if isinstance(value, list) and set(map(type, value)) == {int, float}:
        return list(map(float, value))
    return value


def _checked_key(values: Mapping[str, Any], name: str) -> str:
    key = values[name]
    if not isinstance(key, str):
        raise BadEntrypoint(f"{_FIELD}.{name} is {key!r:.60}; make it a string")
    return key
