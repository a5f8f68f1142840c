"""Lets a replica that has an entry of its own keep its place among the replicas.

All replicas of an entry have the same tasks, so a baseline, in which one of them trains alone, lists them one
by one. Learners choose their data by `site.index` and `site.count`, which therefore travel in the site's
config. They are taken out again before the learner sees the config.
"""

from typing import Any

_KEY = "fedkeel.io/replica"


def with_place(config: dict[str, Any], index: int, count: int) -> dict[str, Any]:
    return config | {_KEY: {"index": index, "count": count}}


def without_place(config: dict[str, Any], index: int, count: int) -> tuple[dict[str, Any], int, int]:
    """Return the learner's config, index and count. The last two stay as given if the config has none."""
    rest = dict(config)
    place = rest.pop(_KEY, {"index": index, "count": count})
    return rest, place["index"], place["count"]
