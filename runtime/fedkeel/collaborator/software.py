"""Finds out what a site runs, for the run's record: its code, its image and its device."""

import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from fedkeel.api import Learner
from fedkeel.collaborator.building import is_torch_learner
from fedkeel.collaborator.process.ipc import LearnerSource
from fedkeel.protocol.tasks import Software
from fedkeel.spec.pods import IMAGE_FILE_VARIABLE

_IMAGE_IS_DUE_AT = time.monotonic() + 5
"""The operator may be away, and training does not depend on it."""


def software_of(learner: Learner, source: LearnerSource) -> Software:
    return Software(code_hash(source.entrypoint, source.code), _image_digest(), _device_of(learner))


@functools.cache
def code_hash(entrypoint: str, code: Path | None) -> str:
    """Call this once the entrypoint is imported. A process keeps what it imported, and so keeps its hash."""
    module = sys.modules.get(entrypoint.partition(":")[0].partition(".")[0])
    digest = hashlib.sha256()
    try:
        files = sorted(_source_files(module, code).items())
        for name, path in files:
            content = path.read_bytes().replace(b"\r\n", b"\n")
            digest.update(b"%b\0%d\0%b" % (os.fsencode(name), len(content), content))
    except OSError:
        return ""
    return f"sha256:{digest.hexdigest()}" if files else ""


def _device_of(learner: Learner) -> str:
    module = getattr(learner, "module", None) if is_torch_learner(learner) else None
    parameter = None if module is None else next(module.parameters(), None)
    return "" if parameter is None else str(parameter.device)


def _source_files(module: object, code: Path | None) -> dict[str, Path]:
    """The entrypoint's module or package. If that lies in the code's folder, those beside it too."""
    if packages := list(getattr(module, "__path__", ())):
        own = Path(packages[0])
    elif file := getattr(module, "__file__", None):
        own = Path(file)
    else:
        return {}
    files = set(_modules_in(own) if packages else [own])
    if code and own.parent.resolve() == code.resolve():
        files.update(_modules_in(own.parent))
    return {file.relative_to(own.parent).as_posix(): file for file in files}


def _modules_in(folder: Path) -> Iterator[Path]:
    """Only packages are entered, so that data and virtual environments are not."""
    yield from (file for file in folder.glob("[!.]*.py") if file.is_file())
    for marker in folder.glob("[!.]*/__init__.py"):
        yield from _modules_in(marker.parent)


def _image_digest() -> str:
    if not (name := os.environ.get(IMAGE_FILE_VARIABLE)):
        return ""
    while not (digest := Path(name).read_text("utf-8")) and time.monotonic() < _IMAGE_IS_DUE_AT:
        time.sleep(0.1)
    return digest
