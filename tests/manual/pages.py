"""The manual's pages, and a way to run what they say."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.builders import ROOT

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    "SECURITY.md",
    *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")),
]


def text(page):
    return (ROOT / page).read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", text(page), flags=re.DOTALL | re.MULTILINE)


def script(page, *, on_cluster=False):
    """The page's commands in order: those for a cluster, or the rest but for installing."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    if on_cluster:
        return "\n".join(line for line in lines if line.startswith("kubectl "))
    return "\n".join(line for line in lines if not re.match("(kubectl|helm|docker|pip|make) ", line))


def run(commands, folder, **variables):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", commands],
        cwd=folder,
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{commands}\n{done.stdout}{done.stderr}"
    return done.stdout
