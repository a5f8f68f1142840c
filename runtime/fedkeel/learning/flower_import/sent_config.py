"""Finds what a strategy sends beside the model, which becomes `learner.config.flower`.

A strategy adds to its config as it makes its messages, as FedProx does. So it is asked for those of round 1.
"""

from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Strategy

from fedkeel.learning.flower_import.interception import IdleGrid, Start
from fedkeel.learning.flower_import.strategies import setting
from fedkeel.usercode import describe_exception

_KEYS = {
    "arraysKey": ("arrayrecord_key", "arrays"),
    "configKey": ("configrecord_key", "config"),
    "weightKey": ("weighted_by_key", "num-examples"),
}
"""Each of fedkeel's keys, with the strategy's setting for it and the default of both."""
_ROUND_KEY = "server-round"
_OLDER_ROUND_KEY = "server_round"


def flower_section(start: Start, core: Any, sites: int, notes: list[str]) -> dict[str, Any]:
    """Return the section. `core` is the strategy inside any wrappers."""
    keys = {name: setting(core, attribute, default) for name, (attribute, default) in _KEYS.items()}
    if isinstance(start.strategy, Strategy):
        train = _first_messages(start, "configure_train", start.train_config, keys, sites, notes)
        evaluate = _first_messages(start, "configure_evaluate", start.evaluate_config, keys, sites, notes)
    else:
        train = _older_config(core, "on_fit_config_fn", start.rounds, notes)
        evaluate = _older_config(core, "on_evaluate_config_fn", start.rounds, notes)
        if hasattr(core, "proximal_mu"):
            train["proximal_mu"] = core.proximal_mu
    section: dict[str, Any] = {}
    for name, config in (("trainConfig", train), ("evaluateConfig", evaluate)):
        if kept := _without_bytes(name, config, notes):
            section[name] = kept
    for name, (_, default) in _KEYS.items():
        if keys[name] != default:
            section[name] = keys[name]
    return section


def _first_messages(
    start: Start, method: str, config: dict[str, Any], keys: dict[str, str], sites: int, notes: list[str]
) -> dict[str, Any]:
    """Return the config in the messages that the strategy's `method` makes for round 1."""
    arrays = ArrayRecord({name: Array(tensor) for name, tensor in start.model.items()})
    try:
        messages = list(getattr(start.strategy, method)(1, arrays, ConfigRecord(config), IdleGrid(sites)))
    except Exception as error:
        # The app's own method may need nodes that answer, or something that its own `start` sets up.
        notes.append(
            f"{method} failed when tried ({describe_exception(error)}), so its additions are left out."
        )
        return config
    if not messages:
        return config
    content = messages[0].content
    if set(content) != {keys["arraysKey"], keys["configKey"]}:
        notes.append(
            f"{method} sends the records {', '.join(content)}. Sites get only {keys['arraysKey']} and "
            f"{keys['configKey']}, whose names are arraysKey and configKey in learner.config.flower."
        )
    configs = [dict(next(iter(message.content.config_records.values()), {})) for message in messages]
    if any(other != configs[0] for other in configs):
        notes.append(f"{method} gives each node another config. Every site gets that of the first.")
    return {key: value for key, value in configs[0].items() if key != _ROUND_KEY}


def _older_config(strategy: Any, name: str, rounds: int, notes: list[str]) -> dict[str, Any]:
    """Return what the strategy's function of that name gives for round 1."""
    function = getattr(strategy, name, None)
    if function is None:
        return {}
    first = dict(function(1))
    changing: set[str] = set()
    for round in range(2, rounds + 1):
        later = function(round)
        changing |= {key for key in first.keys() | later.keys() if first.get(key) != later.get(key)}
    if first.get(_OLDER_ROUND_KEY) == 1:
        # A site adds that key itself.
        del first[_OLDER_ROUND_KEY]
        changing.discard(_OLDER_ROUND_KEY)
    if changing:
        notes.append(
            f"{name} changes {', '.join(sorted(changing))} from round to round, but sites always get "
            "the config of round 1. Have the client work that out from server_round in its config."
        )
    return first


def _without_bytes(name: str, config: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, bytes) for item in items):
            notes.append(
                f"{key} is left out of {name}, because a manifest cannot hold bytes. Put them in a file."
            )
        else:
            kept[key] = value
    return kept
