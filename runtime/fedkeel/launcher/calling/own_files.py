"""Finds the files of the user's own modules that the sites will import, without importing any.

It follows import statements. The modules that are loaded would not show an import inside a function that has
yet to be called, nor where a plain value came from.
"""

import contextlib
import dis
import importlib.util
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_IMPORT = dis.opmap["IMPORT_NAME"]


def own_files(modules: Iterable[str], code: Path) -> dict[str, bytes]:
    """Return the content of the user's own modules among these, and of those that they import, by name.

    The sites look in the folder `code` for what this process cannot find.
    """
    contents = {}
    seen = set()
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        waiting.append(parent)
        if file := _file_of(name, code):
            package = name if file.stem == "__init__" else parent
            # A site that imports a broken file reports that, with its traceback.
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                contents[name] = file.read_bytes()
                waiting += imported_by(compile(contents[name], file, "exec"), package)
    return contents


def imported_by(code: CodeType, package: str = "") -> Iterator[str]:
    """Yield the full name of everything that this code imports. Not all of them are modules."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imported_by(constant, package)
    # Most functions import nothing, and disassembling is slow.
    if _IMPORT not in code.co_code[::2]:
        return
    steps = [step for step in dis.get_instructions(code) if step.opcode != dis.EXTENDED_ARG]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opcode == _IMPORT:
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield module
                yield from (f"{module}.{member}" for member in members.argval or ())


def _file_of(name: str, code: Path) -> Path | None:
    """Return the module's file, if it has one that is not Python's, fedkeel's or an installed package's."""
    top, *parts = name.split(".")
    if top in ("fedkeel", "__main__"):
        return None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        # The program has made this module itself.
        return None
    if spec is None:
        places = [code / top]
    elif spec.submodule_search_locations is not None:
        places = [Path(folder) for folder in spec.submodule_search_locations]
    else:
        places = [Path(spec.origin).with_suffix("")] if spec.origin and spec.has_location else []
    stems = [place.joinpath(*parts) for place in places if _is_own(place)]
    files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
    return next(filter(Path.is_file, files), None)


def _is_own(place: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(place.parts)
    return not (is_installed or place.is_relative_to(_STANDARD_LIBRARY))
