"""Loads a Federation, and explains what is wrong with one in the manifest's own terms."""

import difflib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from fedkeel import limits
from fedkeel.spec.documents import DocumentError, read_documents
from fedkeel.spec.fields import PATTERN_HINTS, Section
from fedkeel.spec.overrides import BadOverride, Override
from fedkeel.spec.schema import API_VERSION, KIND, Federation

S = TypeVar("S", bound=Section)

_PROBLEMS_SHOWN = 50
_METHODS_ELSEWHERE = {
    "FedAvg": "WeightedMean, the default",
    "FedProx": "a term in the learner's loss, such as TorchLearner's proximal_mu",
    "FedAvgM": "aggregation.optimizer: {name: SGD, momentum: ...}",
    **{f"Fed{name}": f"aggregation.optimizer: {{name: {name}}}" for name in ("Adagrad", "Adam", "Yogi")},
}
"""Algorithms that a user may give as `method`, with where each is really set."""


class ManifestError(Exception):
    """The manifest is refused. The message has a line per problem."""


def load_federation(
    path: Path, overrides: Sequence[Override] = (), warn: Callable[[str], None] = lambda _: None
) -> Federation:
    """Read the one Federation in a file; documents of other kinds are passed over."""
    return load(path, lambda documents: federation_in(documents, str(path), overrides, warn), warn)


def federation_in(
    documents: list[Any], name: str, overrides: Sequence[Override], warn: Callable[[str], None]
) -> Federation:
    """Edit and check the one Federation among the documents. Warnings call their source by `name`."""
    document = _only_federation(documents)
    if has_blank_masking(document):
        raise ManifestError("spec.secureAggregation: it is blank; write {} to turn it on, or remove it")
    for override in overrides:
        for surprise in override.surprises:
            warn(f"--set {surprise}")
        for lacking in override.apply(document):
            if override.value is None:
                warn(f"{name} has no {lacking}, so nothing is removed")
            else:
                warn(f"{name} has no {lacking}, so check that the learner reads it")
    return parse_federation(document)


def has_blank_masking(document: object) -> bool:
    """Return whether a Federation has `secureAggregation:` with no value.

    Any other blank field counts as absent. For this one, that would silently send every update in clear.
    """
    spec = document.get("spec") if isinstance(document, dict) else None
    return isinstance(spec, dict) and spec.get("secureAggregation", "") is None


def load(path: Path, parse: Callable[[list[Any]], S], warn: Callable[[str], None]) -> S:
    """Read a file's documents and pass them to `parse`. Each warning and error starts with the path."""

    def warn_at(line: int, text: str) -> None:
        warn(f"{path}: line {line}: {text}")

    try:
        with path.open("rb") as file:
            return parse(read_documents(file.read(limits.MAX_MANIFEST_BYTES + 1), warn_at))
    except IsADirectoryError:
        raise ManifestError(f"{path}: it is a folder; name the manifest in it") from None
    except OSError as error:
        raise ManifestError(f"{path}: cannot be read: {error.strerror}") from None
    except (BadOverride, DocumentError, ManifestError) as error:
        raise ManifestError("\n".join(f"{path}: {line}" for line in str(error).splitlines())) from None


def validated(root: type[S], document: object) -> S:
    """Build `root` from the document, or raise ManifestError with a line for each problem."""
    try:
        return root.model_validate(document)
    except ValidationError as error:
        problems = error.errors()[:_PROBLEMS_SHOWN]
        lines = [f"{_path(problem['loc']):.300}: {_explain(problem, root)}" for problem in problems]
        more = error.error_count() - len(lines)
        if more > 0:
            lines.append(f"and {more} more")
        raise ManifestError("\n".join(line.removeprefix(": ") for line in lines)) from None


def parse_federation(document: Mapping[str, Any]) -> Federation:
    federation = validated(Federation, document)
    # The limit applies to the JSON too, because the aggregator reads that, and sites get their config in it.
    size = len(federation.to_json().encode())
    if size > limits.MAX_MANIFEST_BYTES:
        raise ManifestError(
            f"spec: as JSON it takes {size:,} bytes, and the limit is {limits.MAX_MANIFEST_BYTES:,}; "
            "put paths in config, not data"
        )
    return federation


def _only_federation(documents: list[Any]) -> dict[str, Any]:
    objects = [document for document in documents if isinstance(document, dict)]
    found = [document for document in objects if document.get("kind") == KIND]
    if len(found) > 1:
        raise ManifestError(f"it holds {len(found)} Federations; keep one in each file")
    if not found:
        kinds = ", ".join(repr(document["kind"]) for document in objects if "kind" in document)
        others = f", only {kinds}" if kinds else ""
        raise ManifestError(
            f"it holds no Federation{others}; one starts with 'apiVersion: {API_VERSION}' and 'kind: {KIND}'"
        )
    return found[0]


def _path(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _explain(problem: Mapping[str, Any], root: type[Section]) -> str:
    """Reword one of pydantic's errors for the author of the manifest."""
    got = f"got {json.dumps(problem['input'], default=str):.80}"
    match problem["type"]:
        case "missing":
            return "is required"
        case "extra_forbidden":
            *parents, name = problem["loc"]
            known = _field_names(root, parents)
            near = difflib.get_close_matches(name, known, n=1)
            if near:
                return f"unknown field; did you mean {near[0]}?"
            return f"unknown field; use {', '.join(known)}"
        case "value_error":
            return str(problem["ctx"]["error"])
        case "string_pattern_mismatch":
            pattern = problem["ctx"]["pattern"].removeprefix("^$|")
            return f"expected {PATTERN_HINTS[pattern]}; {got}"
        case "string_type" if isinstance(problem["input"], int | float):
            return f"expected text; {got}, so put the value in quotes"
        case "literal_error" if (
            problem["loc"][-1] == "method" and str(problem["input"]) in _METHODS_ELSEWHERE
        ):
            name = str(problem["input"])
            return f"{name} is no method here; it is {_METHODS_ELSEWHERE[name]}"
        case "model_type" | "dict_type":
            return f"expected a mapping; {got}"
        case _:
            return f"{problem['msg'].replace('Input should be', 'expected')}; {got}"


def _field_names(root: type[Section], location: list[int | str]) -> list[str]:
    """Return the names of the fields that the section at `location` may have."""
    section: Any = root
    for part in location:
        if isinstance(part, str):
            kind = next(field.annotation for field in section.model_fields.values() if field.alias == part)
            section = next(
                k for k in (*get_args(kind), kind) if isinstance(k, type) and issubclass(k, Section)
            )
    return [field.alias for field in section.model_fields.values()]
