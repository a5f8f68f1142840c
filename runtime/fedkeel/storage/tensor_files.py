"""Reads and writes safetensors files.

The writer is our own, and lays a file out as the library does. Every round waits for a file to be written,
and the library is slower: it builds the header anew each time, and leaves the disk idle until the whole file
is synced. The library reads only whole tensors into memory, so `open_tensors` just has it check the header.

The format forgets the order of the tensors, which a learner may rely on. So unless they are in the order of
their names, the writer records their order in the metadata.
"""

import json
import math
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open

from fedkeel.tensors.dtypes import BFLOAT16, DType, Model, TensorError, dtype_named, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import FileRegion, StoredTensor, Tensor, pieces

_Tensor = TypeVar("_Tensor")

_CODES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    BFLOAT16: "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
"""The format's code for each type. Tensors are stored in this order, widest first, to keep them aligned."""
_DTYPE_NAMES = {code: name for name, code in _CODES.items()}
_LENGTH_BYTES = 8
"""A file starts with the length of its header, in this many bytes."""
_ORDER_KEY = "fedkeel.order"
"""The metadata entry that lists, for each tensor in its own order, its place among the sorted names."""
_BUFFER_BYTES = 2**18
_FLUSH_BYTES = 2**23


def write_tensors(path: Path, tensors: Mapping[str, Tensor], label: tuple[str, str]) -> None:
    """Write the tensors as a safetensors file. `label` is the key and value of a metadata entry."""
    layout = tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    names, entries = _entries(layout)
    metadata = dict([label]) | _order_entry(tuple(tensors))
    header = f'{{"__metadata__":{_compact(metadata)}{entries}}}'.encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb", buffering=_BUFFER_BYTES) as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        flushed = written = 0
        for name in names:
            tensor = tensors[name]
            if not isinstance(tensor, StoredTensor) and tensor.dtype.byteorder == ">":
                tensor = tensor.byteswap()
            for piece in pieces(tensor):
                written += file.write(piece.data)
                if written - flushed >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
                    # On Linux this starts the disk's work without waiting for it, and frees the pages that
                    # are written already, which are then quicker to fill again than fresh ones.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    flushed = written


@lru_cache(4)
def _entries(tensors: tuple[tuple[str, DType, tuple[int, ...]], ...]) -> tuple[list[str], str]:
    """Return the tensors' names in the order of storage, and their part of the header's JSON."""
    ranks = {name: rank for rank, name in enumerate(_CODES)}
    entries = {}
    offset = 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: (ranks[tensor[1].name], tensor[0])):
        end = offset + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = "".join(f",{_compact(name)}:{_compact(entry)}" for name, entry in entries.items())
    return list(entries), text


@lru_cache(4)
def _order_entry(names: tuple[str, ...]) -> dict[str, str]:
    places = {name: place for place, name in enumerate(sorted(names))}
    if tuple(places) == names:
        return {}
    return {_ORDER_KEY: ",".join(str(places[name]) for name in names)}


def in_written_order(tensors: Mapping[str, _Tensor], metadata: Mapping[str, str]) -> dict[str, _Tensor]:
    """Return a file's tensors in the order that `write_tensors` was given, or else in that of their names.

    An entry that does not fit is ignored. A tool that adds or removes tensors may have copied it.
    """
    by_place = {str(place): name for place, name in enumerate(sorted(tensors))}
    places = metadata.get(_ORDER_KEY, "").split(",")
    if sorted(places) != sorted(by_place):
        places = list(by_place)
    return {by_place[place]: tensors[by_place[place]] for place in places}


def _compact(content: object) -> str:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))


def read_tensors(path: Path) -> tuple[Model, dict[str, str]]:
    """Return the tensors and the metadata. Raise ValueError if the file is damaged."""
    with _reporting_damage(path), safe_open(path, framework="np") as file:
        names = file.keys()
        if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
            # The library asks numpy for the type by name, and numpy knows it only after this.
            dtype_named(BFLOAT16)
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def open_tensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Return the tensors in the order of their names, unread, and the metadata.

    The file stays open while any of the tensors is kept, so it may be deleted meanwhile. Raise ValueError if
    the file is damaged.
    """
    file = path.open("rb", buffering=0)
    region = FileRegion(file)
    weakref.finalize(region, file.close)
    with _reporting_damage(path), safe_open(path, framework="np"):
        header_bytes = int.from_bytes(region.read(0, _LENGTH_BYTES).data, "little")
        header = json.loads(region.read(_LENGTH_BYTES, header_bytes).tobytes())
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in sorted(header.items()):
        code = entry["dtype"]
        if code not in _DTYPE_NAMES:
            raise TensorError(f"tensor {name!r:.80} has a type that numpy lacks ({code}); convert it")
        dtype_name = _DTYPE_NAMES[code]
        info = TensorInfo(name, dtype_name, tuple(entry["shape"]), not is_float(dtype_named(dtype_name)))
        tensors[name] = StoredTensor(info, region, _LENGTH_BYTES + header_bytes + entry["data_offsets"][0])
    return tensors, metadata


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{path.name} is not a whole safetensors file: {error}") from None
