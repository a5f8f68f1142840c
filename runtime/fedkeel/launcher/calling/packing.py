"""Pickles a learner that is defined in the calling program, and works out its fingerprint.

A hash of the pickle would not do as a fingerprint. It changes whenever a cell is run again, and a run has to
resume then, even in a new kernel. The fingerprint therefore comes from a second pickling, which leaves out
file names, line numbers, addresses and the order of sets.
"""

import functools
import hashlib
import importlib
import io
import linecache
import marshal
import pickle
import sys
from dataclasses import dataclass, field
from enum import EnumType
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from fedkeel.collaborator.pickled import with_cache
from fedkeel.launcher.calling.own_files import imported_by, own_files
from fedkeel.launcher.given_learner import GivenLearner

_CACHED: Any = type(functools.cache(print))
_DEFINITIONS = (type, FunctionType, _CACHED)
_CODE_PARTS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount"),
)
_INCIDENTAL = {"__doc__", "__firstlineno__", "__slotnames__", "_cloudpickle_submodules"}
"""What cloudpickle keeps of a class or a function, and what differs although the two do the same."""


@dataclass
class _Found:
    """What a learner has been found to refer to."""

    files: set[str] = field(default_factory=set)
    """The files and cells that its code comes from."""
    modules: set[str] = field(default_factory=set)
    """The modules that the sites will import, rather than get a copy of."""
    globals: list[tuple[str, object]] = field(default_factory=list)


def pack(learner: object, code: Path = Path()) -> GivenLearner:
    """Pickle a learner for sites that work in the folder `code`. Raise TypeError if that cannot be done."""
    found = _Found()
    pickled = io.BytesIO()
    try:
        digest = _digest(learner, found)
        _Copier(pickled).dump(learner)
    except Exception as error:
        name = next((name for name, value in reversed(found.globals) if _is_to_blame(value)), None)
        what = f"the global {name!r}" if name else "something"
        raise TypeError(
            f"learner refers to {what}, which cannot be copied to the sites' processes ({error}); "
            "create that inside the learner instead"
        ) from None
    files = sorted(own_files(found.modules, code).items())
    fingerprint = hashlib.sha256(digest + repr(files).encode()).hexdigest()
    import_path = [str(Path(folder).absolute()) for folder in sys.path]
    sources = {name: linecache.getlines(name) for name in found.files}
    return GivenLearner(pickle.dumps((import_path, sources)) + pickled.getvalue(), fingerprint)


class _Copier(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles three things better than cloudpickle: code, the program's cached functions, and odd modules."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            # This keeps the file's name, by which a traceback finds its lines.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is _CACHED and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return with_cache, (value.__wrapped__, value.cache_parameters())
        has_module_subclass = ModuleType in type(value).__mro__[1:]
        if has_module_subclass and value.__name__ in sys.modules:
            # torch.backends.cudnn is one of these.
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def _is_to_blame(value: object) -> bool:
    if isinstance(value, _DEFINITIONS):
        return False
    try:
        _Copier(io.BytesIO()).dump(value)
    except Exception:
        return True
    return False


def _digest(value: object, found: _Found) -> bytes:
    digest = hashlib.sha256()
    # A large array arrives as it lies in memory, which may be in Fortran's order.
    file = SimpleNamespace(write=lambda data: digest.update(pickle.PickleBuffer(data).raw()))
    _Describer(file, found).dump(value)
    return digest.digest()


class _Describer(_Copier):
    """Writes what a value is made of, in a form that is only hashed. It notes what it meets in `found`."""

    def __init__(self, file: object, found: _Found) -> None:
        super().__init__(file)
        self._found = found

    def persistent_id(self, value: Any) -> object:
        """Return a stand-in for a value whose own pickle would vary, or None."""
        kind = type(value)
        if kind is str:
            # A pickle also records whether equal strings are one object.
            return value.encode(errors="surrogatepass")
        if kind in (set, frozenset):
            return sorted(_digest(member, self._found) for member in value)
        if kind is CodeType:
            self._found.files.add(value.co_filename)
            self._found.modules.update(imported_by(value))
            return [getattr(value, part) for part in _CODE_PARTS]
        if issubclass(kind, ModuleType):
            self._found.modules.add(value.__name__)
        if kind is _CACHED:
            self._found.modules.add(value.__module__)
        torch = sys.modules.get("torch")
        if torch and issubclass(kind, torch.UntypedStorage | torch.TypedStorage):
            # torch's own pickle has the storage's address.
            storage = getattr(value, "_untyped_storage", value).cpu()
            content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
            return [str(getattr(value, "dtype", "")), hashlib.sha256(content).digest()]
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not isinstance(value, type | FunctionType):
            return reduced
        if reduced is NotImplemented:
            self._found.modules.add(value.__module__)
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        attributes, slots = reduced[2]
        state = {name: part for name, part in {**attributes, **slots}.items() if name not in _INCIDENTAL}
        if isinstance(value, FunctionType):
            state["__code__"] = value.__code__
            state["__globals__"] = sorted(state["__globals__"].items())
            self._found.globals += state["__globals__"]
        else:
            state["__bases__"] = value.__bases__
        if isinstance(value, EnumType):
            state["__members__"] = [(member.name, member.value) for member in list[Any](value)]
        # The state is written after the value has been remembered, so a value may refer to itself.
        return str, (value.__name__,), sorted(state.items())
