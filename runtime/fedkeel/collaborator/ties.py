"""Finds the tensors that are tied to a site's local tensors: the same weights under another name."""

from collections.abc import Collection

from fedkeel.tensors.aliases import aliases_of, tied_in_torch
from fedkeel.tensors.dtypes import Model


def other_names(local: Collection[str], model: Model) -> dict[str, str]:
    """Map each name that is tied to a local tensor, and is not in `local` itself, to that tensor's name."""
    found: dict[str, str] = {}
    for names in tied_in_torch(model):
        original = next((name for name in names if name in local), None)
        if original:
            found |= {name: original for name in names if name not in local}
    return found | aliases_of({*local, *found}, model)
