"""Reads a model that the user names: a safetensors file, by its path or its URL."""

import http.client
import tempfile
import threading
import urllib.request
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

import numpy as np

from fedkeel.spec.storage import BUCKET_SCHEMES
from fedkeel.storage.bucket import Bucket
from fedkeel.storage.folder import is_disk_full
from fedkeel.storage.records import StorageError
from fedkeel.storage.tensor_files import read_tensors
from fedkeel.tensors.dtypes import Model, TensorError, can_stand_for, is_sound
from fedkeel.tensors.layout import Layout

_SILENCE_SECONDS = 60
_PIECE_BYTES = 2**20
_RETRY_SECONDS = (0.5, 2, 8, 20)


class SourceError(Exception):
    """The message says why the model cannot be read. It leaves out the URL, which may hold a token."""


def read_model(url: str, folder: Path, scratch: Path, stopping: threading.Event) -> Model:
    """A relative path starts at `folder`. `stopping` breaks off a download."""
    if url.startswith(BUCKET_SCHEMES):
        return _read_object(url, scratch)
    if not url.startswith(("http://", "https://")):
        if url.startswith("file://"):
            url = unquote(url.removeprefix("file://")).removeprefix("localhost")
        return _read(folder / url)
    with tempfile.TemporaryDirectory(dir=scratch) as private:
        return _read(_fetch(url, Path(private, "the download"), stopping))


def fitted(model: Model, layout: Layout) -> Model:
    """The model in a learner's order and types."""
    fix = "use a file that was saved from this learner's model"
    if unknown := model.keys() - layout.offsets.keys():
        raise SourceError(f"it has tensor {min(unknown)!r:.80}, which the learner's model lacks; {fix}")
    result = {}
    for info in layout:
        if (tensor := model.get(info.name)) is None:
            raise SourceError(f"it lacks the learner's tensor {info.name!r}; {fix}")
        if tensor.shape != info.shape or not can_stand_for(tensor.dtype, info.dtype):
            raise SourceError(
                f"its tensor {info.name!r} is {tensor.dtype.name}{list(tensor.shape)}, "
                f"but the learner's is {info.dtype_name}{list(info.shape)}; {fix}"
            )
        with np.errstate(over="ignore"):
            result[info.name] = tensor.astype(info.dtype, copy=False)
        if not is_sound(result[info.name], tensor if info.buffer else None):
            raise SourceError(f"its tensor {info.name!r} holds NaN or infinity as {info.dtype_name}")
    return result


def _read_object(url: str, scratch: Path) -> Model:
    bucket, name = f"{urlsplit(url).scheme}://{urlsplit(url).netloc}", url.split("/", 3)[-1]
    try:
        with Bucket(bucket, scratch).local(name) as path:
            return _read(path)
    except (FileNotFoundError, IsADirectoryError, ValueError):
        raise SourceError(f"{bucket} has no object {name!r:.200}") from None
    except StorageError as error:
        raise SourceError(str(error)) from None


def _fetch(url: str, path: Path, stopping: threading.Event) -> Path:
    pauses = list(_RETRY_SECONDS)
    while True:
        try:
            if "@" in urlsplit(url).netloc:
                raise SourceError(
                    "a user name in the URL is not supported; use a signed URL, or mount the file"
                )
            with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response, path.open("wb") as file:
                while not stopping.is_set() and (piece := response.read1(_PIECE_BYTES)):
                    file.write(piece)
            return path
        except (OSError, http.client.HTTPException, ValueError) as error:
            if is_disk_full(error):
                raise
            if isinstance(error, ValueError | http.client.InvalidURL):
                raise SourceError("it is not a valid URL; write spaces and the like as %XX") from None
            is_refusal = isinstance(error, HTTPError) and error.code < 500 and error.code != 429
            if is_refusal or not pauses or stopping.wait(pauses.pop(0)):
                raise SourceError(f"the download failed: {error}") from None


def _read(path: Path) -> Model:
    try:
        if not path.is_file():
            raise SourceError(f"the aggregator finds no file {path}")
        model = dict(sorted(read_tensors(path)[0].items()))
        Layout.of(model)
    except TensorError as error:
        raise SourceError(str(error)) from None
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error}") from None
    except ValueError as error:
        raise SourceError(f"{error}; save the model with the safetensors library") from None
    except (TypeError, AttributeError) as error:
        raise SourceError(f"{path.name} holds a type that numpy lacks ({error}); convert it") from None
    return model
