"""safetensors files.

They are written here, byte for byte as the library would. Every round waits for one, and the library builds
its header anew each time, and leaves the disk idle until the whole file is synced.
"""

import json
import math
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedkeel.tensors.dtypes import BFLOAT16, Array, DType, Model, as_bytes, dtype_named

_CODES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
}
_CODES |= {BFLOAT16: "BF16", "float16": "F16", "uint16": "U16", "int16": "I16"}
_CODES |= {"int8": "I8", "uint8": "U8", "bool": "BOOL"}
"""In the order in which tensors are stored, which keeps each one aligned."""
_BUFFER_BYTES = 2**18
_FLUSH_BYTES = 2**23


def write_tensors(path: Path, tensors: Mapping[str, Array], label: tuple[str, str]) -> None:
    """`label` is the one metadata entry."""
    names, entries = _entries(tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()))
    header = f'{{"__metadata__":{_compact(dict([label]))}{entries}}}'.encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb", buffering=_BUFFER_BYTES) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        flushed = written = 0
        for name in names:
            tensor = tensors[name]
            content = as_bytes(tensor.byteswap() if tensor.dtype.byteorder == ">" else tensor).data
            for start in range(0, len(content), _FLUSH_BYTES):
                written += file.write(content[start : start + _FLUSH_BYTES])
                if written - flushed >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
                    # On Linux this starts the disk's work without waiting for it, and frees the pages that
                    # are written already, which are then quicker to fill again than fresh ones.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    flushed = written


@lru_cache(4)
def _entries(tensors: tuple[tuple[str, DType, tuple[int, ...]], ...]) -> tuple[list[str], str]:
    ranks, entries, offset = {name: rank for rank, name in enumerate(_CODES)}, {}, 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: (ranks[tensor[1].name], tensor[0])):
        place = [offset, offset := offset + math.prod(shape) * dtype.itemsize]
        entries[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": place}
    return list(entries), "".join(f",{_compact(name)}:{_compact(entry)}" for name, entry in entries.items())


def _compact(content: object) -> str:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))


def read_tensors(path: Path) -> tuple[Model, dict[str, str]]:
    """Return the tensors and the metadata. Raise ValueError if the file is damaged."""
    try:
        with safe_open(path, framework="np") as file:
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                # The library asks numpy for the type by name, and numpy knows it only after this.
                dtype_named(BFLOAT16)
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path.name} is not a whole safetensors file: {error}") from None
