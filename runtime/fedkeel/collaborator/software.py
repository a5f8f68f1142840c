"""Finds out what a site runs, for the run's record: its code, its image and its device."""

import functools
import hashlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from fedkeel.api import Learner
from fedkeel.collaborator.building import is_torch_learner
from fedkeel.collaborator.process.ipc import LearnerSource
from fedkeel.protocol.tasks import Software
from fedkeel.spec.pods import IMAGE_FILE_VARIABLE

_IMAGE_IS_DUE_AT = time.monotonic() + 5
"""When to stop waiting for the image's digest. Training has to go on even if the operator is down."""


def software_of(learner: Learner, source: LearnerSource) -> Software:
    return Software(code_hash(source), _image_digest(), _device_of(learner))


def code_hash(source: LearnerSource) -> str:
    """Return a hash of the learner's source files, or "" if they cannot be found or read.

    Call this once the learner is built. The result is cached, because a process goes on running the code that
    it imported even if the files change.
    """
    return _first_hash(source.entrypoint, source.command, source.code)


def hash_on_disk(entrypoint: str, command: tuple[str, ...], code: Path | None) -> str:
    """Return the hash that the learner's files have now, or "". None of them is imported."""
    top_level_name = entrypoint.partition(":")[0].partition(".")[0]
    digest = hashlib.sha256()
    try:
        if command:
            files = sorted(_script_files(command, code or Path()).items())
        else:
            files = sorted(_source_files(_place_of(top_level_name, code), code).items())
        for name, path in files:
            content = path.read_bytes().replace(b"\r\n", b"\n")
            digest.update(b"%b\0%d\0%b" % (os.fsencode(name), len(content), content))
    except OSError:
        return ""
    return f"sha256:{digest.hexdigest()}" if files else ""


_first_hash = functools.cache(hash_on_disk)


def _device_of(learner: Learner) -> str:
    """Return the device of a TorchLearner's module, or "" if it is not known."""
    if not is_torch_learner(learner):
        return ""
    module = getattr(learner, "module", None)
    if module is None:
        return ""
    parameter = next(module.parameters(), None)
    return "" if parameter is None else str(parameter.device)


def _place_of(name: str, code: Path | None) -> Path | None:
    """Return the file of a top-level module, or the folder of a package, as an import would find it."""
    if module := sys.modules.get(name):
        folders = getattr(module, "__path__", None)
        file = getattr(module, "__file__", None)
    else:
        import_path = [str(code), *sys.path] if code else sys.path
        # The second search also asks the finders that an editable install adds.
        spec = PathFinder.find_spec(name, import_path) or importlib.util.find_spec(name)
        folders = spec.submodule_search_locations if spec else None
        file = spec.origin if spec and spec.has_location else None
    place = next(iter(folders or ()), file)
    return Path(place) if place else None


def _source_files(own: Path | None, code: Path | None) -> dict[str, Path]:
    """Return the files of the entrypoint's module or package, by relative path.

    If it lies directly in the code's folder, the modules and packages beside it are included.
    """
    if own is None:
        return {}
    files = set(_modules_in(own)) if own.is_dir() else {own}
    if code and own.parent.resolve() == code.resolve():
        files.update(_modules_in(own.parent))
    return {file.relative_to(own.parent).as_posix(): file for file in files}


def _script_files(command: tuple[str, ...], code: Path) -> dict[str, Path]:
    """Return the modules in the code's folder, and the scripts that the command names."""
    files = {file.relative_to(code).as_posix(): file for file in _modules_in(code)}
    scripts = [word for word in command if word.endswith((".py", ".sh"))]
    return files | {name: code / name for name in scripts if (code / name).is_file()}


def _modules_in(folder: Path) -> Iterator[Path]:
    """Yield the Python files in a folder and its packages. Data and virtual environments are not entered."""
    yield from (file for file in folder.glob("[!.]*.py") if file.is_file())
    for marker in folder.glob("[!.]*/__init__.py"):
        yield from _modules_in(marker.parent)


def _image_digest() -> str:
    """Return the digest of the pod's image, or "". It appears in a file soon after the pod has started."""
    file_name = os.environ.get(IMAGE_FILE_VARIABLE)
    if not file_name:
        return ""
    while True:
        digest = Path(file_name).read_text("utf-8")
        if digest or time.monotonic() >= _IMAGE_IS_DUE_AT:
            return digest
        time.sleep(0.1)
