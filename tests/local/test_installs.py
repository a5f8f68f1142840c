"""Each way of installing runs a federation from a new venv, outside the checkout."""

import shutil
import subprocess
import sys
import venv

import pytest

from tests.builders import ROOT

pytestmark = pytest.mark.timeout(900)


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel(folder):
    """Built from the sdist, so that both are checked."""
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A new repository with this working tree's files, so that uncommitted work is tested too."""
    for name in ("runtime", "operator"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--quiet"], ["add", "."], [*identity, "commit", "--message=test"]):
        call("git", *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow(".gitignore"))])
def test_the_base_install_runs_a_federation_without_torch_or_kopf(project, tmp_path, source):
    scripts = tmp_path / "venv/bin"
    venv.create(scripts.parent, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")
    call(*pip, "install", "--no-compile", source(tmp_path / "source"))
    installed = {line.split("==")[0].lower() for line in call(*pip, "list", "--format=freeze").split()}
    assert "fedkeel" in installed
    assert not installed & {"torch", "kopf", "kubernetes"}
    project.command[:3] = [scripts / "fedkeel"]
    project.write(sites="a").run()
    assert project.model()["steps"] == 2
    project.command[1:] = ["init", "new"]
    project.run()
    assert "is valid" in call(scripts / "fedkeel", "validate", project.folder / "new/federation.yaml")
    assert "fetch" in call(scripts / "kubectl-fedkeel", "--help")
