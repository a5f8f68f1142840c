"""`fedkeel init`: writes a new project."""

import shlex
from importlib.util import find_spec
from pathlib import Path

import click

from fedkeel.cli.inputs import refuse
from fedkeel.cli.starter import PACKAGES, project_files


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option(
    "--learner",
    type=click.Choice(list(PACKAGES), case_sensitive=False),
    default="numpy",
    show_default=True,
    help="What the learner is written with.",
)
def init(folder: Path, learner: str) -> None:
    """Write a project that runs at once, here or on a cluster.

    It has a learner, a manifest, a kustomization, requirements and a Dockerfile. No file is overwritten.

    \b
    Example:
      fedkeel init mine --learner torch
    """
    files = project_files(folder.resolve().name, learner)
    try:
        taken = [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]
        # The hidden files are ignore lists. The user's own are kept, and are no reason to refuse.
        clashes = [name for name in taken if not name.startswith(".")]
        if clashes:
            refuse(f"{folder} has {', '.join(clashes)} already; choose another DIR")
        folder.mkdir(parents=True, exist_ok=True)
        written = [name for name in files if name not in taken]
        for name in written:
            (folder / name).write_text(files[name], encoding="utf-8")
    except OSError as error:
        refuse(f"cannot write to {folder} ({error.strerror}); choose another DIR")
    for name in taken:
        patterns = ", ".join(files[name].split())
        click.echo(f"Warning: {folder / name} is yours, and was kept; check that it has {patterns}", err=True)
    steps = []
    if folder.resolve() != Path.cwd():
        steps.append(f"cd {shlex.quote(str(folder))}")
    if not find_spec(PACKAGES[learner]):
        steps.append("pip install -r requirements.txt")
    steps.append("fedkeel run federation.yaml")
    click.echo(f"Wrote to {folder}: {', '.join(written)}\n\nTo train:")
    click.echo("\n".join(f"  {step}" for step in steps))
