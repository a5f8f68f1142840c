"""The files of a new project, from the templates beside this module."""

import json
import re
from importlib.resources import files
from string import Template

PACKAGES = {"numpy": "numpy", "torch": "torch", "flower": "flwr"}
"""By kind of learner."""

_REQUIREMENTS = {"numpy": "numpy>=1.26", "torch": "torch>=2.2", "flower": "flwr>=1.42"}
_MAX_NAME_CHARS = 40


def project_files(folder_name: str, learner: str) -> dict[str, str]:
    # Importing this would add a quarter to the start of every command.
    from importlib.metadata import version

    from fedkeel.spec.json_schema import FILE_NAME, schema_text

    name = re.sub("[^a-z0-9]+", "-", folder_name.lower())[:_MAX_NAME_CHARS].strip("-") or "project"
    # Neither of the chart's images has Flower, so its learner needs the project's own from the start.
    has_image = learner == "flower"
    values = {
        "name": name,
        "quoted_name": json.dumps(name),
        "entrypoint": "client_fn" if learner == "flower" else "build",
        "requirement": _REQUIREMENTS[learner],
        "base_name": f"fedkeel{'-torch' * (learner == 'torch')}:{version('fedkeel')}",
        "schema": FILE_NAME,
        "unless_image": "# " * has_image,
        "if_image": "# " * (not has_image),
    }
    templates = {
        "learner.py": f"{learner}.py",
        **{
            name: name for name in ("federation.yaml", "kustomization.yaml", "requirements.txt", "Dockerfile")
        },
        ".gitignore": "ignored",
        ".dockerignore": "ignored",
    }
    return {
        name: Template((files(__name__) / f"{source}.in").read_text("utf-8")).substitute(values)
        for name, source in templates.items()
    } | {FILE_NAME: schema_text()}
