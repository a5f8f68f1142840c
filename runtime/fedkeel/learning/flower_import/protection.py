"""Carries a Flower app's differential privacy and secure aggregation over.

Protection that has no counterpart becomes a `privacy` section that lacks its numbers. The loader refuses such
a manifest, so the app cannot train unprotected until somebody has decided that it may.
"""

from typing import Any

from flwr.server.workflow import SecAggPlusWorkflow

from fedkeel.learning.flower_import.own_code import name_of, overrides, sign_of_privacy
from fedkeel.learning.flower_import.strategies import flowers_name

_FIXED_CLIPPING = (
    "DifferentialPrivacyServerSideFixedClipping",
    "DifferentialPrivacyClientSideFixedClipping",
)


def is_secure_aggregation(helper: object) -> bool:
    return isinstance(helper, SecAggPlusWorkflow)


def privacy_wrappers(layers: list[Any]) -> list[Any]:
    """Return those of a strategy's layers that are Flower's own wrappers for differential privacy."""
    return [layer for layer in layers if flowers_name(layer).startswith(("DifferentialPrivacy", "DPFedAvg"))]


def privacy_of(
    layers: list[Any], helpers: list[Any], sampled: int, notes: list[str]
) -> dict[str, Any] | None:
    """Return `spec.privacy` for a run in which `sampled` sites train in a round, or None if it needs none."""
    wrappers = privacy_wrappers(layers)
    for thing in (*layers, *helpers):
        is_carried_over = any(thing is wrapper for wrapper in wrappers) or is_secure_aggregation(thing)
        sign = sign_of_privacy(thing)
        if sign and not is_carried_over:
            notes.append(
                f"{name_of(thing)} may protect privacy, because it has the name {sign}. The manifest does "
                "not run until you complete its privacy section, or remove it. See docs/privacy.md."
            )
            return {"mode": "Central"}
    if not wrappers:
        return None
    is_changed = any(overrides(wrappers[0]))
    if len(wrappers) > 1 or is_changed or flowers_name(wrappers[0]) not in _FIXED_CLIPPING:
        notes.append(
            f"{' around '.join(map(name_of, wrappers))} has no counterpart. The manifest does not run until "
            "you give its privacy section a fixed clipNorm and a noiseMultiplier. See docs/privacy.md."
        )
        return {"mode": "Central"}
    return _fixed_clipping(wrappers[0], sampled, notes)


def _fixed_clipping(wrapper: Any, sampled: int, notes: list[str]) -> dict[str, Any]:
    notes.append(
        f"{name_of(wrapper)} became Central privacy. There, all updates have the same weight, each site is "
        "sampled independently, and the noise is added before any server optimizer. Epsilon may differ."
    )
    multiplier = wrapper.noise_multiplier
    # Flower divides the noise by num_sampled_clients, and fedkeel by the size of the sample.
    if wrapper.num_sampled_clients != sampled:
        multiplier *= max(1, sampled / wrapper.num_sampled_clients)
        notes.append(
            f"num_sampled_clients is {wrapper.num_sampled_clients}, but {sampled} sites train in a round. "
            f"With a noiseMultiplier of {multiplier:g}, the model gets at least as much noise as in Flower."
        )
    privacy = {"mode": "Central", "clipNorm": wrapper.clipping_norm, "noiseMultiplier": multiplier}
    if accountant := getattr(wrapper, "accountant", None):
        privacy["delta"] = accountant.config.target_delta
        if accountant.config.max_epsilon is not None:
            privacy["maxEpsilon"] = accountant.config.max_epsilon
    return privacy
