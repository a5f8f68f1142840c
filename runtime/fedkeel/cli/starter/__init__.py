"""The files of a new project, from the templates beside this module."""

import json
import re
from importlib.resources import files
from string import Template

PACKAGES = {"numpy": "numpy", "torch": "torch", "flower": "flwr"}
"""The package that each kind of learner imports."""

_REQUIREMENTS = {"numpy": "numpy>=1.26", "torch": "torch>=2.2", "flower": "flwr>=1.42"}
_MAX_NAME_CHARS = 40


def project_name(folder_name: str) -> str:
    """Make a name that Kubernetes accepts."""
    return re.sub("[^a-z0-9]+", "-", folder_name.lower())[:_MAX_NAME_CHARS].strip("-") or "project"


def project_files(folder_name: str, learner: str) -> dict[str, str]:
    """Return the text of each file of a new project, by file name."""
    # At the top of the module, this import would make every command a quarter slower to start.
    from importlib.metadata import version

    from fedkeel.spec.json_schema import FILE_NAME, schema_text

    name = project_name(folder_name)
    # Neither of the chart's images has Flower, so its learner needs the project's own from the start.
    has_image = learner == "flower"
    base_image = "fedkeel-torch" if learner == "torch" else "fedkeel"
    values = {
        "name": name,
        "quoted_name": json.dumps(name),
        "entrypoint": "client_fn" if learner == "flower" else "build",
        "requirement": _REQUIREMENTS[learner],
        "base_name": f"{base_image}:{version('fedkeel')}",
        "schema": FILE_NAME,
        # These two start a template's line, and comment it out where it does not apply.
        "unless_image": "# " if has_image else "",
        "if_image": "" if has_image else "# ",
    }
    templates = {
        "learner.py": f"{learner}.py",
        "federation.yaml": "federation.yaml",
        "kustomization.yaml": "kustomization.yaml",
        "requirements.txt": "requirements.txt",
        "Dockerfile": "Dockerfile",
        ".gitignore": "ignored",
        ".dockerignore": "ignored",
    }
    texts = {}
    for file_name, source in templates.items():
        template = Template((files(__name__) / f"{source}.in").read_text("utf-8"))
        texts[file_name] = template.substitute(values)
    texts[FILE_NAME] = schema_text()
    return texts
