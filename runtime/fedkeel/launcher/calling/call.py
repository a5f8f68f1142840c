"""The function `fedkeel.run`, which turns its arguments into a plan for the launcher."""

import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from fedkeel.api import Learner, Site
from fedkeel.launcher import given_learner
from fedkeel.launcher.calling.packing import pack
from fedkeel.launcher.calling.relay import in_python_terms, launch_apart
from fedkeel.launcher.calling.results import Run, read_run
from fedkeel.launcher.plan import Plan
from fedkeel.launcher.screens import screen_of_this_process
from fedkeel.logs import FEDERATION_VARIABLE
from fedkeel.spec.documents import DocumentError, read_documents
from fedkeel.spec.loader import ManifestError, federation_in, load
from fedkeel.spec.membership import why_not_local
from fedkeel.spec.overrides import Override, folder_name
from fedkeel.spec.schema import KIND, Federation, FederationSpec
from fedkeel.text import some

_FINGERPRINT_CHARS = 8


def run(
    manifest: str | os.PathLike[str] | Mapping[str, Any],
    *,
    learner: Callable[[Site], Learner] | None = None,
    output: str | os.PathLike[str] | None = None,
    set: Mapping[str, Any] | None = None,
    fresh: bool = False,
    logs: bool = False,
    workers: int | None = None,
) -> Run:
    """Run a federation as local processes, as `fedkeel run` does, and return its results.

    Calling it again resumes the run. An interrupt ends the run's processes before it is raised.

    Args:
        manifest: The path of a manifest, or its content as a dict.
        learner: A Learner class, or a function that takes a Site and returns a Learner. It may be defined in
            a notebook, and it takes the place of the manifest's entrypoint at the local sites.
        output: The folder of the run and its results. By default, it is below `runs`.
        set: Fields to change, by their paths under `spec`, as in `{"learner.learningRate": 0.1}`.
        fresh: Whether to replace the run that is in `output`.
        logs: Whether to show what the learners print.
        workers: The number of processes in which the sites' learners take turns.

    Raises:
        RunFailed: The run has failed, or could not start. The error has the learners' tracebacks.
        ValueError: The manifest or `set` is invalid.
        TypeError: `learner` cannot be called with a Site, or cannot be copied to other processes.
        RuntimeError: The caller is itself part of a run.
    """
    # Each site would otherwise start a run, whose sites would each start one, and so on.
    if FEDERATION_VARIABLE in os.environ:
        raise RuntimeError(
            f"fedkeel.run was called inside the run {os.environ[FEDERATION_VARIABLE]}, which loads this file "
            'too; put the call under `if __name__ == "__main__":`, or in a file of its own'
        )
    if workers is not None and not (isinstance(workers, Integral) and workers >= 1):
        raise ValueError(f"workers is {workers!r}; give a whole number from 1")
    if not isinstance(set, Mapping | None):
        raise ValueError(f"set is a {type(set).__name__}; give a dict, such as {{'rounds': 5}}")
    screen = screen_of_this_process()

    def warn(text: str) -> None:
        screen.warn(f"Warning: {in_python_terms(text)}")

    overrides = [_override(path, value) for path, value in (set or {}).items()]
    federation = _load(manifest, overrides, learner is not None, warn)
    if reason := why_not_local(federation.spec):
        raise ValueError(reason)
    name = folder_name(federation.metadata.name, overrides)
    code = Path.cwd() if isinstance(manifest, Mapping) else Path(manifest).absolute().parent
    given = None
    if learner is not None:
        _check_who_runs_the_learner(federation.spec, warn)
        _check_that_sites_can_build(learner)
        given = pack(learner, code)
        # Each version of the learner gets its own run, as each `set` does.
        name = f"{name}-{given.fingerprint[:_FINGERPRINT_CHARS]}"
    plan = Plan(
        federation=federation,
        code=code,
        output=Path("runs", name) if output is None else Path(output),
        fresh=fresh,
        logs=logs,
        workers=workers,
        learner=given,
    )
    folder = plan.output.absolute()
    launch_apart(plan, screen)
    return read_run(folder, federation.spec)


def _load(
    manifest: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[Override],
    has_learner: bool,
    warn: Callable[[str], None],
) -> Federation:
    is_dict = isinstance(manifest, Mapping)

    def parse(documents: list[Any]) -> Federation:
        if has_learner:
            for document in documents:
                _name_the_given_learner(document)
        return federation_in(documents, "the manifest" if is_dict else str(manifest), overrides, warn)

    try:
        if isinstance(manifest, Mapping):
            return parse([_as_json(manifest, "the manifest")])
        return load(Path(manifest), parse, warn)
    except (ManifestError, ValueError) as error:
        raise ValueError(in_python_terms(str(error))) from None


def _name_the_given_learner(document: Any) -> None:
    """Put the given learner in place of any other. The schema reports a document of the wrong shape."""
    if not (isinstance(document, dict) and document.get("kind") == KIND):
        return
    spec = document.get("spec")
    if isinstance(spec, dict) and isinstance(section := spec.get("learner") or {}, dict):
        spec["learner"] = section | {"entrypoint": given_learner.ENTRYPOINT, "command": None}


def _check_who_runs_the_learner(spec: FederationSpec, warn: Callable[[str], None]) -> None:
    if spec.learner.entrypoint != given_learner.ENTRYPOINT:
        raise ValueError("give either learner, or an entrypoint or a whole learner section in set, not both")
    external = [entry.name for entry in spec.collaborators if entry.external]
    if len(external) == len(spec.collaborators):
        raise ValueError("learner is only for local sites, and every site is external; leave it out")
    if external:
        warn(f"No code is sent to external sites, so site.yaml has to name the learner at {some(external)}")


def _check_that_sites_can_build(learner: object) -> None:
    if isinstance(learner, str):
        raise TypeError(
            f"learner is text; pass the class itself, or set={{'learner.entrypoint': {learner!r:.80}}}"
        )
    if not callable(learner):
        raise TypeError(
            f"learner is an instance of {type(learner).__name__}, but each site builds its own; "
            "pass the class, or a function that takes a Site and returns a Learner"
        )
    # Flower's classes and apps are called in other ways.
    if inspect.isfunction(learner) or (isinstance(learner, type) and issubclass(learner, Learner)):
        try:
            inspect.signature(learner, follow_wrapped=False).bind("site")
        except TypeError as error:
            where = "its __init__" if isinstance(learner, type) else "it"
            raise TypeError(
                f"each site calls {learner.__name__}(site), which would fail ({error}); "
                f"let {where} take the Site, and need nothing else"
            ) from None


def _override(path: str, value: Any) -> Override:
    try:
        place = Override.parse(f"{path}=null")
    except ValueError:
        raise ValueError(f"set: {path!r:.80} is not a field's path, such as learner.learningRate") from None
    return replace(place, value=_as_json({"value": value}, f"set[{path!r}]")["value"])


def _as_json(mapping: Mapping[str, Any], name: str) -> Any:
    """Return a copy of the mapping, with the values that it would have if it were read from a file."""
    try:
        (document,) = read_documents(json.dumps(mapping, default=_plain).encode())
    except (TypeError, DocumentError) as error:
        raise ValueError(f"{name}: {error}") from None
    return document


def _plain(value: Any) -> Any:
    """Convert the values that programs often have where a manifest has text, numbers, lists or mappings."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}; use text, numbers, lists and dicts")
