"""Reads a model that the user names: a safetensors file, by its path or its URL."""

import tempfile
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
from safetensors import SafetensorError, safe_open

from fedkeel.spec.storage import BUCKET_SCHEMES
from fedkeel.storage.bucket import Bucket
from fedkeel.storage.records import StorageError
from fedkeel.storage.tensor_files import read_tensors
from fedkeel.tensors.dtypes import Model, TensorError, can_stand_for, is_sound
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.wrappers import counterparts


class SourceError(Exception):
    """The model cannot be read. The message says why, and leaves out the URL, which may hold a token."""


def read_model(url: str, folder: Path, scratch: Path, stopping: threading.Event) -> Model:
    """Read the model. A relative path starts at `folder`. `stopping` breaks off a download."""
    if url.startswith(BUCKET_SCHEMES):
        return _read_object(url, scratch)
    if path := local_path(url, folder):
        return _read(path)
    with tempfile.TemporaryDirectory(dir=scratch) as private:
        return _read_download(url, Path(private, "the download"), stopping)


def local_path(url: str, folder: Path) -> Path | None:
    """The file that the URL names, or None if the model comes over the network."""
    if url.startswith(("http://", "https://", *BUCKET_SCHEMES)):
        return None
    if url.startswith("file://"):
        return folder / unquote(url.removeprefix("file://")).removeprefix("localhost")
    return folder / url


def fitted(model: Model, layout: Layout) -> Model:
    """Return the model with a learner's names, order and types, or raise SourceError."""
    names = counterparts(model, layout.offsets)
    model = {names.get(name, name): tensor for name, tensor in model.items()}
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
    parts = urlsplit(url)
    bucket = f"{parts.scheme}://{parts.netloc}"
    name = url.split("/", 3)[-1]
    try:
        with Bucket(bucket, scratch).local(name) as path:
            return _read(path)
    except (FileNotFoundError, IsADirectoryError, ValueError):
        raise SourceError(f"{bucket} has no object {name!r:.200}") from None
    except StorageError as error:
        raise SourceError(str(error)) from None


def _read_download(url: str, path: Path, stopping: threading.Event) -> Model:
    # Only a run that starts from a URL pays for this import.
    from fedkeel.storage.download import DownloadFailed, download

    try:
        download(url, path, stopping, is_whole=_is_whole)
    except DownloadFailed as error:
        raise SourceError(str(error)) from None
    return _read(path)


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, framework="np"):
            return True
    except SafetensorError:
        return False


def _read(path: Path) -> Model:
    try:
        if not path.is_file():
            raise SourceError(
                f"the aggregator finds no file {path}; give an absolute path, or one that starts from the "
                "code's folder, which for fedkeel run is the manifest's folder"
            )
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
