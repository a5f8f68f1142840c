"""The migration from stored format 1, which the first release wrote.

Records are migrated as they are read, and never rewritten. A run that goes on adds records of today's format
after them. The files that the records name, and the sites' state, are the same in both formats.

Format 1 knew only training. The names here are spelled out, because they describe stored data, and must not
follow a later change to the code.
"""

import json
import zlib
from collections.abc import Iterable
from typing import Any

from fedkeel.rounds.progress import Progress

_MODELS = {"model": "model", "bestModel": "best model", "heldModel": "held model"}
_RESULT_FILES = {
    "last.safetensors": ["model"],
    "best.safetensors": ["best model", "model"],
    "cross-site.json": ["cross-site scores"],
}
_OF_TRAINING = ("skipped", "privacySpent")
_OF_THE_RANKING = (
    *("best", "bestSites", "bestGapSites", "scoresSinceBest", "gappedValue", "gappedBy"),
    *("held", "gapsInARow", "scoringSites", "divergedSites"),
)


def json_crc32(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def migrate_commit(old: dict[str, Any]) -> dict[str, Any]:
    progress = dict(old["progress"])
    round = old["model"]["round"]
    artefacts = {name: _model(old[field]) for field, name in _MODELS.items() if field in old}
    if "state" in old:
        artefacts["server state"] = {"kind": "tree", "round": round, "file": old["state"]}
    if matrix := progress.pop("crossSite", None):
        artefacts["cross-site scores"] = {
            "kind": "text",
            "round": round,
            "text": json.dumps(matrix, indent=1) + "\n",
        }
    ranking = _taken_from(progress, _OF_THE_RANKING)
    progress["workflow"] = _taken_from(progress, _OF_TRAINING) | {"ranking": ranking}
    progress["isLineFinished"] = progress.pop("scored", False)
    return {
        "time": old["time"],
        "setup": old["setup"],
        "artefacts": artefacts,
        "optional": [name for name in ("best model", "held model") if name in artefacts],
        "download": "model",
        "resultFiles": _RESULT_FILES,
        "progress": progress,
    }


def abandoned_commits(newest_first: Iterable[tuple[int, Progress]]) -> list[int]:
    """Find the commits that a run has fallen back from, which format 1 did not record.

    Every commit of a run is further on than the one before. So one that is not has been done again.
    """
    abandoned = []
    later = None
    for number, progress in newest_first:
        place = (progress.round, progress.is_line_finished)
        if later is not None and place >= later:
            abandoned.append(number)
        else:
            later = place
    return sorted(abandoned)


def _model(file: dict[str, Any]) -> dict[str, Any]:
    return {"kind": "model", "round": file["round"], "file": file["name"], "crc32": file["crc32"]}


def _taken_from(source: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: source.pop(name) for name in names if name in source}
