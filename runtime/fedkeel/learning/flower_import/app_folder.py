"""Reads what a Flower app declares in its pyproject.toml, and finds the files that belong to it."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from flwr.cli.build import get_filtered_fab_paths
from flwr.cli.utils import collect_files, filter_paths_for_publish
from flwr.common.config import flatten_dict

from fedkeel.learning.flower_import import CannotImport

T = TypeVar("T")

_FLOWER = "flwr>=1.42"
_IS_FLOWER = re.compile(r"\s*flwr(?![\w.-])", re.IGNORECASE)
_KIND_NAMES = {str: "text", dict: "a table", list: "a list", int: "a whole number"}


@dataclass(frozen=True)
class AppFolder:
    """A Flower app, as far as it is known without running it."""

    folder: Path
    server_app: str
    client_app: str
    run_config: dict[str, Any]
    supernodes: int | None
    requirements: list[str]
    files: list[str]
    notes: list[str]


def read_app_folder(folder: Path) -> AppFolder:
    path = folder / "pyproject.toml"
    try:
        return _from_document(folder, tomllib.loads(path.read_text("utf-8-sig")))
    except OSError as error:
        raise CannotImport(f"cannot read {path} ({error.strerror}); name the Flower app's folder") from None
    except UnicodeDecodeError:
        raise CannotImport(f"{path} is not UTF-8; save it in that encoding") from None
    except ValueError as error:
        raise CannotImport(f"{path}: {error}") from None


def _from_document(folder: Path, document: dict[str, Any]) -> AppFolder:
    notes: list[str] = []
    client_app = _component(document, "clientapp")
    files = get_filtered_fab_paths(filter_paths_for_publish(collect_files(folder)), document)
    module = client_app.partition(":")[0].replace(".", "/")
    if not {f"{module}.py", f"{module}/__init__.py"} & set(files):
        notes.append(
            f"{module}.py is not among the app's files. Add the package that has it to requirements.txt."
        )
    return AppFolder(
        folder=folder,
        server_app=_component(document, "serverapp"),
        client_app=client_app,
        run_config=flatten_dict(_value(document, dict, "tool", "flwr", "app", "config")),
        supernodes=_supernodes(document),
        requirements=_requirements(document, notes),
        files=files,
        notes=notes,
    )


def _value(document: dict[str, Any], kind: type[T], *keys: str) -> T | None:
    """Return the value under these keys, or None if there is none. Raise ValueError if it is no `kind`."""
    table = _value(document, dict, *keys[:-1]) if len(keys) > 1 else document
    value = (table or {}).get(keys[-1])
    if value is not None and type(value) is not kind:
        raise ValueError(f"{'.'.join(keys)} is {value!r:.80}; make it {_KIND_NAMES[kind]}")
    return value


def _component(document: dict[str, Any], name: str) -> str:
    reference = _value(document, str, "tool", "flwr", "app", "components", name)
    if not reference or not re.fullmatch(r"\w[\w.]*:[\w.]+", reference):
        raise ValueError(f'[tool.flwr.app.components] needs {name} = "MODULE:NAME", as a Flower app has')
    return reference


def _supernodes(document: dict[str, Any]) -> int | None:
    """Return the size of the default federation. Newer apps keep that outside their folder."""
    federations = ("tool", "flwr", "federations")
    default = _value(document, str, *federations, "default")
    if default is None:
        return None
    if _value(document, dict, *federations, default) is None:
        raise ValueError(
            f"the default federation is {default!r}, which [tool.flwr.federations] lacks; correct it"
        )
    count = _value(document, int, *federations, default, "options", "num-supernodes")
    if count is not None and count < 1:
        raise ValueError(f"num-supernodes is {count}; make it at least 1")
    return count


def _requirements(document: dict[str, Any], notes: list[str]) -> list[str]:
    """Return the dependencies, with the Flower that fedkeel needs, and without its simulation engine."""
    declared = _value(document, list, "project", "dependencies")
    if declared is None:
        notes.append(
            "pyproject.toml has no project.dependencies. Add the app's packages to requirements.txt."
        )
    requirements = [_FLOWER]
    for dependency in map(str, declared or ()):
        if not _IS_FLOWER.match(dependency):
            requirements.append(dependency)
        elif re.search("==|~=|<|@", dependency):
            notes.append(
                f"The app asks for {dependency}. fedkeel needs {_FLOWER}, so requirements.txt has that."
            )
    return requirements
