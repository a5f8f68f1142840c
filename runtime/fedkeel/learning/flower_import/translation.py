"""Makes a Federation's spec from a Flower app and the strategy that it started."""

import io
import math
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Any

from flwr.clientapp import ClientApp

from fedkeel import notices
from fedkeel.api import Site
from fedkeel.learning.flower_app import AppLearner
from fedkeel.learning.flower_import import MODEL_FILE, CannotImport, own_code, protection
from fedkeel.learning.flower_import.app_folder import AppFolder
from fedkeel.learning.flower_import.interception import FLOWERS_DEFAULT_NODES, Start
from fedkeel.learning.flower_import.own_code import name_of
from fedkeel.learning.flower_import.sent_config import flower_section
from fedkeel.learning.flower_import.strategies import aggregation_of, held_by, is_flowers, layers_of, setting
from fedkeel.spec.participation import share
from fedkeel.spec.secure_aggregation import FEWEST_MEMBERS
from fedkeel.usercode import BadEntrypoint


@dataclass(frozen=True)
class Draft:
    """A spec, and notes on where it departs from the app."""

    spec: dict[str, Any]
    notes: list[str]


def translate(app: AppFolder, client: ClientApp, start: Start) -> Draft:
    notes: list[str] = []
    layers = layers_of(start.strategy)
    core = _core_of(layers, notes)
    aggregation = aggregation_of(core, notes)
    is_masked = any(map(protection.is_secure_aggregation, start.helpers))
    sites = _count_sites(app, core, _updates_needed(layers, aggregation, is_masked), is_masked, notes)
    fraction = _sample_fraction(core, sites, is_masked, notes)
    privacy = protection.privacy_of(layers, list(start.helpers), share(fraction, sites), notes)

    spec: dict[str, Any] = {
        "rounds": start.rounds,
        "learner": {"entrypoint": app.client_app, "config": _config(app, start, core, sites, notes)},
        "collaborators": [{"name": "site", "replicas": sites}],
        "aggregation": aggregation,
        "participation": {"sampleFraction": fraction},
    }
    if start.model:
        spec["initialModel"] = {"url": MODEL_FILE}
    if setting(core, "fraction_train") == 0:
        spec["workflow"] = {"type": "Evaluate"}
        for name in ("rounds", "aggregation", "participation"):
            del spec[name]
        notes.append("fraction_train is 0, so the run scores the first model once, and trains nothing.")
    if setting(core, "fraction_evaluate") == 0:
        spec["collaborators"][0]["tasks"] = ["Train"]
    if privacy:
        spec["privacy"] = privacy
    if is_masked:
        spec["secureAggregation"] = {}
        notes.append(
            "SecAgg became secureAggregation, which needs none of its settings. A round waits for a site "
            "that drops out after training, instead of unmasking it."
        )
    if start.timeout_seconds and privacy:
        notes.append(
            f"The timeout of {start.timeout_seconds:g} s is left out: Central privacy has no deadline."
        )
    elif start.timeout_seconds:
        spec.setdefault("participation", {})["deadlineSeconds"] = start.timeout_seconds

    for layer in layers:
        notes += own_code.overrides(layer)
    notes += _settings_left_out(start, core)
    notes += _objections_of_sites(client, spec["learner"]["config"], sites)
    return Draft(spec, notes)


def _core_of(layers: list[Any], notes: list[str]) -> Any:
    """Return the outermost strategy that does not leave the updates to another one."""
    wrappers = protection.privacy_wrappers(layers)
    plain = [layer for layer in layers if layer not in wrappers]
    core = next((layer for layer in plain if not _may_delegate(layer)), layers[-1])
    if len(plain) > 1:
        notes.append(
            f"The app has strategies inside one another ({', '.join(map(name_of, plain))}). "
            f"The manifest has the rule and the settings of {name_of(core)} alone."
        )
    return core


def _may_delegate(strategy: Any) -> bool:
    has_own_rule = own_code.own_methods(strategy).keys() & {"aggregate_train", "aggregate_fit"}
    return bool(has_own_rule and held_by(strategy))


def _objections_of_sites(client: ClientApp, config: dict[str, Any], sites: int) -> list[str]:
    """Build the learner as a site will, which calls none of the app's functions, and return what it says."""
    objections: list[str] = []
    try:
        with notices.collected_in(objections), redirect_stderr(io.StringIO()):
            AppLearner(client, Site(name="site-0", index=0, count=sites, config=config))
    except BadEntrypoint as error:
        objections.append(f"The sites will not start: {error}")
    return [f"{objection}." for objection in objections]


def _updates_needed(layers: list[Any], aggregation: dict[str, Any], is_masked: bool) -> int:
    """Return how many sites have to train in a round, for the rule, the noise and the masking to work."""
    needs = [1, *(wrapper.num_sampled_clients for wrapper in protection.privacy_wrappers(layers))]
    if aggregation.get("method") == "Krum":
        needs += [2 * aggregation["byzantine"] + 3, aggregation["selected"] + aggregation["byzantine"]]
    if is_masked:
        needs.append(FEWEST_MEMBERS)
    return int(max(needs))


def _count_sites(app: AppFolder, core: Any, updates_needed: int, is_masked: bool, notes: list[str]) -> int:
    """Return the app's number of nodes, or if it gives none, the fewest with which its strategy works."""
    awaited: int = max(setting(core, f"min_{what}_nodes", 1) for what in ("train", "evaluate", "available"))
    if app.supernodes:
        if app.supernodes < awaited:
            notes.append(f"num-supernodes is {app.supernodes}, but the strategy waits for {awaited} nodes.")
        return max(app.supernodes, awaited)
    sites = max(awaited, updates_needed, FLOWERS_DEFAULT_NODES)
    fraction = setting(core, "fraction_train")
    if fraction and not is_masked and updates_needed > setting(core, "min_train_nodes", 1):
        sites = max(sites, math.ceil(updates_needed / fraction))
    notes.append(
        f"pyproject.toml gives no num-supernodes, so there are {sites} sites. Set replicas to yours."
    )
    return sites


def _sample_fraction(core: Any, sites: int, is_masked: bool, notes: list[str]) -> float:
    """Return the share of the sites that Flower would have train."""
    fraction: float = min(1, setting(core, "fraction_train", 1))
    fewest: int = setting(core, "min_train_nodes", 1)
    if fraction == 0:
        return 1
    if is_masked and fraction < 1:
        notes.append(
            f"Every site trains, not {fraction:g} of them, because secureAggregation allows no sampling."
        )
        return 1
    if fewest > share(fraction, sites):
        notes.append(
            f"The strategy samples {fraction:g} of the nodes, but at least {fewest}, so sampleFraction is "
            f"{fewest / sites:g}. Lower it when you add sites."
        )
        return fewest / sites
    return fraction


def _config(app: AppFolder, start: Start, core: Any, sites: int, notes: list[str]) -> dict[str, Any]:
    if "flower" in app.run_config:
        raise CannotImport(
            "the run config has the key flower, which fedkeel uses itself; rename it in the app"
        )
    for key in ("partition-id", "num-partitions"):
        if key in app.run_config:
            notes.append(
                f"The run config has {key}, and here that replaces the one in context.node_config. "
                "If the app splits its data by node_config, remove the key from learner.config."
            )
    if section := flower_section(start, core, sites, notes):
        return app.run_config | {"flower": section}
    return app.run_config


def _settings_left_out(start: Start, core: Any) -> Iterator[str]:
    if function := start.evaluate_fn or setting(core, "evaluate_fn"):
        yield (
            f"evaluate_fn ({name_of(function)}) does not run. To score on central data, add a site that has "
            "that data and tasks: [Evaluate]."
        )
    fraction = setting(core, "fraction_evaluate", 1)
    if 0 < fraction < 1:
        yield f"fraction_evaluate is {fraction:g}, but every site scores. See evaluation.everyRounds."
    for task in ("train", "evaluate"):
        function = setting(core, f"{task}_metrics_aggr_fn")
        if function and not is_flowers(function):
            yield f"{name_of(function)} does not run. Each {task} metric is the sites' weighted mean."
    if not setting(core, "accept_failures", True):
        yield "accept_failures is false, but a round goes on without a failed site. Set minResults."
    for helper in start.helpers:
        if not is_flowers(helper):
            yield f"{name_of(helper)} is the app's own part of the server, and does not run."
    if start.has_counted_nodes:
        yield "The ServerApp counted its nodes first. What it worked out from that will not follow replicas."
