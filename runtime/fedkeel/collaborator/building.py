"""Turns the manifest's entrypoint or command into a Learner."""

import sys

from fedkeel.api import Learner, Site
from fedkeel.collaborator.process.ipc import Build
from fedkeel.protocol.replicas import without_place
from fedkeel.usercode import BadEntrypoint, resolve


def build_learner(build: Build) -> Learner:
    """Import the entrypoint and make the site's Learner. A script or Flower code is wrapped in one."""
    source = build.source
    source.cache_dir.mkdir(parents=True, exist_ok=True)
    config, index, count = without_place(build.config, build.index, build.count)
    site = Site(
        name=source.site,
        index=index,
        count=count,
        seed=build.seed,
        config=config,
        cache_dir=source.cache_dir,
    )
    if source.command:
        from fedkeel.scripts.learner import ScriptLearner

        return ScriptLearner(source.command, source.code, site, source.pods)
    entry = resolve(source.entrypoint, source.code, "spec.learner.entrypoint, or site.yaml")
    built = _from_flower(entry, site) or entry(site)
    learner = built if isinstance(built, Learner) else _from_flower(built, site)
    if learner is None:
        raise BadEntrypoint(
            f"{source.entrypoint} returned a {type(built).__name__}; return a fedkeel.Learner"
        )
    return learner


def is_torch_learner(learner: Learner) -> bool:
    """Return whether this is a TorchLearner, without importing torch into a process that does not use it."""
    adapter = sys.modules.get("fedkeel.learning.torch")
    return adapter is not None and isinstance(learner, adapter.TorchLearner)


def _from_flower(found: object, site: Site) -> Learner | None:
    """Return a Learner if `found` is a Flower client. That is only possible once Flower has been imported."""
    if "flwr" not in sys.modules:
        return None
    from fedkeel.learning.flower import adapt

    return adapt(found, site)
