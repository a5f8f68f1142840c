"""Reads a model that the user names: a safetensors file, by its path or its URL."""

import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
from safetensors import SafetensorError, safe_open

from fedkeel.spec.storage import BUCKET_SCHEMES
from fedkeel.storage.bucket import Bucket
from fedkeel.storage.records import StorageError
from fedkeel.storage.tensor_files import in_written_order, open_tensors
from fedkeel.tensors.dtypes import TensorError, can_stand_for
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.stored import StoredTensor
from fedkeel.tensors.wrappers import counterparts


class SourceError(Exception):
    """The model cannot be read. The message says why, and leaves out the URL, which may hold a token."""


def open_model(url: str, folder: Path, scratch: Path, stopping: threading.Event) -> dict[str, StoredTensor]:
    """Return the model's tensors, which stay in their file.

    A relative path starts at `folder`. `stopping` breaks off a download.
    """
    if url.startswith(BUCKET_SCHEMES):
        return _open_object(url, scratch)
    if path := local_path(url, folder):
        return _open(path)
    # The file stays open after its folder has gone. NFS cannot remove such a folder yet, which does no harm.
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as private:
        return _open_download(url, Path(private, "the download"), stopping)


def local_path(url: str, folder: Path) -> Path | None:
    """The file that the URL names, or None if the model comes over the network."""
    if url.startswith(("http://", "https://", *BUCKET_SCHEMES)):
        return None
    if url.startswith("file://"):
        return folder / unquote(url.removeprefix("file://")).removeprefix("localhost")
    return folder / url


def fit(model: Mapping[str, StoredTensor], into: Mapping[str, StoredTensor]) -> None:
    """Copy the model's values into a learner's tensors, which have their own types, or raise SourceError."""
    names = counterparts(model, into)
    model = {names.get(name, name): tensor for name, tensor in model.items()}
    fix = "use a file that was saved from this learner's model"
    if unknown := model.keys() - into.keys():
        raise SourceError(f"it has tensor {min(unknown)!r:.80}, which the learner's model lacks; {fix}")
    for target in into.values():
        info = target.info
        if (tensor := model.get(info.name)) is None:
            raise SourceError(f"it lacks the learner's tensor {info.name!r}; {fix}")
        if tensor.shape != info.shape or not can_stand_for(tensor.dtype, info.dtype):
            raise SourceError(
                f"its tensor {info.name!r} is {tensor.dtype.name}{list(tensor.shape)}, "
                f"but the learner's is {info.dtype_name}{list(info.shape)}; {fix}"
            )
        with np.errstate(over="ignore"):
            target.fill(tensor)
        if not target.is_sound(tensor if info.buffer else None):
            raise SourceError(f"its tensor {info.name!r} holds NaN or infinity as {info.dtype_name}")


def _open_object(url: str, scratch: Path) -> dict[str, StoredTensor]:
    parts = urlsplit(url)
    bucket = f"{parts.scheme}://{parts.netloc}"
    name = url.split("/", 3)[-1]
    try:
        with Bucket(bucket, scratch).local(name) as path:
            return _open(path)
    except (FileNotFoundError, IsADirectoryError, ValueError):
        raise SourceError(f"{bucket} has no object {name!r:.200}") from None
    except StorageError as error:
        raise SourceError(str(error)) from None


def _open_download(url: str, path: Path, stopping: threading.Event) -> dict[str, StoredTensor]:
    # Only a run that starts from a URL pays for this import.
    from fedkeel.storage.download import DownloadFailed, download

    try:
        download(url, path, stopping, is_whole=_is_whole)
    except DownloadFailed as error:
        raise SourceError(str(error)) from None
    return _open(path)


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, framework="np"):
            return True
    except SafetensorError:
        return False


def _open(path: Path) -> dict[str, StoredTensor]:
    try:
        if not path.is_file():
            raise SourceError(
                f"the aggregator finds no file {path}; give an absolute path, or one that starts from the "
                "code's folder, which for fedkeel run is the manifest's folder"
            )
        model = in_written_order(*open_tensors(path))
        Layout(tensor.info for tensor in model.values())
    except TensorError as error:
        raise SourceError(str(error)) from None
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error}") from None
    except ValueError as error:
        raise SourceError(f"{error}; save the model with the safetensors library") from None
    return model
