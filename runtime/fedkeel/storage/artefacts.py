"""Writes and reads the files of a commit's artefacts."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from fedkeel.rounds.artefacts import File, Tensors, Text, Tree
from fedkeel.storage.records import Artefact, model_crc32
from fedkeel.storage.state_files import open_state, write_state
from fedkeel.storage.store import Store
from fedkeel.storage.tensor_files import open_tensors, write_tensors
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.stored import Tensor

_WORTH_A_THREAD_BYTES = 2**22


@dataclass(frozen=True)
class NewModel:
    """A model that no commit holds yet."""

    layout: Layout
    tensors: Mapping[str, Tensor]


Storable = NewModel | Tree | Text | File | Tensors | Artefact
"""What a commit can store. An Artefact here is one that the last commit holds already."""


def write_artefact(store: Store, stem: str, name: str, round: int, content: Storable) -> Artefact:
    """Store one artefact, and return its record. All files of one attempt at a commit start with `stem`."""
    named = f"{stem}.{name.replace(' ', '-')}"
    file = f"{named}.safetensors"
    match content:
        case Artefact():
            return content
        case Text(text):
            return Artefact(kind="text", round=round, text=text)
        case File(data):
            store.put(named, lambda path: path.write_bytes(data))
            return Artefact(kind="file", round=round, file=named, crc32=zlib.crc32(data))
        case Tree(value):
            store.put(file, lambda path: write_state(path, value))
            return Artefact(kind="tree", round=round, file=file)
        case Tensors(tensors):
            crc32 = _write_tensors(store, file, round, _in_name_order(tensors), tensors)
            return Artefact(kind="tensors", round=round, file=file, crc32=crc32)
        case NewModel(layout, tensors):
            file = f"{stem}.safetensors"
            crc32 = _write_tensors(store, file, round, layout, tensors)
            return Artefact(kind="model", round=round, file=file, crc32=crc32)


def read_artefact(store: Store, artefact: Artefact, model_layout: Layout | None) -> Any:
    """Check an artefact, and return its content. Raise ValueError or FileNotFoundError if it is damaged.

    Its tensors stay in their file, as StoredTensors.
    """
    if artefact.kind == "text":
        return artefact.text
    if artefact.kind == "file":
        data = store.read(artefact.file)
        if zlib.crc32(data) != artefact.crc32:
            raise ValueError(f"the checksum of {artefact.file} does not match")
        return data
    with store.local(artefact.file) as path:
        if artefact.kind == "tree":
            return open_state(path)
        tensors, _ = open_tensors(path)
    layout = Layout(tensor.info for tensor in tensors.values())
    if artefact.kind == "model" and model_layout:
        model_layout.require_same(layout)
        layout = model_layout
    if model_crc32(layout, tensors) != artefact.crc32:
        raise ValueError(f"the checksum of {artefact.file} does not match")
    return {info.name: replace(tensors[info.name], info=info) for info in layout}


def _write_tensors(store: Store, file: str, round: int, layout: Layout, tensors: Mapping[str, Tensor]) -> int:
    """Write the tensors, and return their checksum. For a large model, a thread computes it meanwhile."""

    def write() -> None:
        store.put(file, lambda path: write_tensors(path, tensors, ("round", str(round))))

    if layout.nbytes <= _WORTH_A_THREAD_BYTES:
        write()
        return model_crc32(layout, tensors)
    with ThreadPoolExecutor(1) as helper:
        checksum = helper.submit(model_crc32, layout, tensors)
        write()
        return checksum.result()


def _in_name_order(tensors: Mapping[str, Array]) -> Layout:
    return Layout.of({name: tensors[name] for name in sorted(tensors)})
