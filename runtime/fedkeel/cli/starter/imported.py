"""The files of a project that is made from a Flower app."""

import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from fedkeel.cli.starter import project_files, project_name
from fedkeel.learning.flower_import import MODEL_FILE, ImportedApp
from fedkeel.spec.json_schema import FILE_NAME
from fedkeel.spec.schema import API_VERSION, KIND

_COMMENT_WIDTH = 110
_NAMES_SHOWN = 8
_KUSTOMIZATION = """\
# kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - federation.yaml
"""


class _Dumper(yaml.SafeDumper):
    """Writes YAML that every reader takes alike. Readers differ in which unquoted text is a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"[A-Za-z_][\w./:-]+", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def imported_files(folder_name: str, app: ImportedApp, notes: list[str]) -> dict[str, str]:
    """Return the text of each file that fedkeel adds to the app's own, by file name."""
    files = project_files(folder_name, "flower")
    del files["learner.py"]
    files["federation.yaml"] = _manifest(project_name(folder_name), app, notes)
    files["kustomization.yaml"] = _KUSTOMIZATION
    heading = files["requirements.txt"].splitlines()[0]
    files["requirements.txt"] = "".join(f"{line}\n" for line in (heading, *app.requirements))
    return files


def files_left_behind(source: Path, target: Path, app: ImportedApp) -> list[str]:
    """Return a note that names whatever the app's folder has, and its copy in `target` lacks."""
    copied = {source / name for name in app.files}
    partly_copied = {parent for path in copied for parent in path.parents if parent.is_relative_to(source)}
    left = [
        path.relative_to(source).as_posix()
        for folder in partly_copied | {source}
        for path in folder.iterdir()
        if path not in copied | partly_copied | {source / "pyproject.toml", target}
        and not path.name.startswith((".", "__pycache__"))
    ]
    if not left:
        return []
    names = ", ".join(sorted(left)[:_NAMES_SHOWN])
    if len(left) > _NAMES_SHOWN:
        names += f" and {len(left) - _NAMES_SHOWN} more"
    return [f"Not copied, as Flower would not ship them either: {names}. Copy any that the ClientApp reads."]


def _manifest(name: str, app: ImportedApp, notes: list[str]) -> str:
    image = f"localhost/{name}:1"
    spec: dict[str, Any] = app.spec | {"learner": app.spec["learner"] | {"image": image}}
    lines = [
        f"# yaml-language-server: $schema={FILE_NAME}",
        "#",
        "# learner.config replaces pyproject.toml. For a cluster, build the image from the Dockerfile.",
    ]
    if "initialModel" in spec:
        spec["aggregator"] = {"image": image}
        lines.append(f"# The aggregator uses that image too, because it holds {MODEL_FILE}.")
    if notes:
        lines += ["#", "# Not carried over from the Flower app, or different here:"]
    for note in notes:
        printable = "".join(character if character.isprintable() else " " for character in note)
        lines += textwrap.wrap(printable, _COMMENT_WIDTH, initial_indent="# - ", subsequent_indent="#   ")
    document = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
    return "\n".join([*lines, yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)])
