"""safetensors files, with the library's traps closed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedkeel.tensors.dtypes import BFLOAT16, Array, Model, dtype_named


def write_tensors(path: Path, tensors: Mapping[str, Array], label: tuple[str, str]) -> None:
    """`label` is the one metadata entry: with several, equal tensors would give unequal files."""
    # The library saves a transposed array wrongly, and ascontiguousarray would turn 0-d into 1-d.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(contiguous, path, metadata=dict([label]))
    except SafetensorError as error:
        # The library gives the system's error number only as text.
        if found := re.search(r"os error (\d+)|code: (\d+)", str(error)):
            number = int(found[1] or found[2])
            raise OSError(number, os.strerror(number), str(path)) from None
        raise OSError(f"cannot write {path}: {error}") from None
    # Some releases of the library leave the file readable by its owner alone.
    if path.stat().st_mode != usual_mode:
        path.chmod(usual_mode)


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
