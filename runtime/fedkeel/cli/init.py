"""`fedkeel init`: writes a new project."""

import shlex
import shutil
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import click
from click.core import ParameterSource

from fedkeel.cli.inputs import refuse, require_packages, warn
from fedkeel.cli.starter import PACKAGES, project_files

_RUN = "fedkeel run federation.yaml"


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option(
    "--learner",
    type=click.Choice(list(PACKAGES), case_sensitive=False),
    default="numpy",
    show_default=True,
    help="What the learner is written with.",
)
@click.option(
    "--from-flower",
    "flower_app",
    metavar="APP",
    type=click.Path(path_type=Path, file_okay=False, resolve_path=True),
    help="Make the project from the Flower app in this folder, which may be DIR. "
    "This runs its ServerApp until that starts its strategy.",
)
@click.pass_context
def init(context: click.Context, folder: Path, learner: str, flower_app: Path | None) -> None:
    """Write a project that runs at once, here or on a cluster.

    It has a learner, a manifest, a kustomization, requirements and a Dockerfile. No file is overwritten.

    \b
    Examples:
      fedkeel init mine --learner torch
      fedkeel init mine --from-flower my-flower-app
    """
    if flower_app:
        if context.get_parameter_source("learner") is not ParameterSource.DEFAULT:
            refuse("--from-flower takes the learner from the app; remove --learner")
        _init_from_flower(folder, flower_app)
        return
    _write(folder, project_files(folder.resolve().name, learner))
    if find_spec(PACKAGES[learner]):
        _print_steps(folder, _RUN)
    else:
        _print_steps(folder, "pip install -r requirements.txt", _RUN)


def _init_from_flower(folder: Path, source: Path) -> None:
    from fedkeel.cli.starter.imported import files_left_behind, imported_files
    from fedkeel.learning.flower_import import MODEL_FILE, CannotImport, import_app
    from fedkeel.spec.loader import ManifestError, load_federation

    require_packages("--from-flower", "flower", "flwr")
    target = folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            app = import_app(source, Path(scratch))
        except CannotImport as error:
            refuse(error)
        notes = app.notes
        files: dict[str, str | Path] = {}
        if target != source:
            files |= {name: source / name for name in app.files}
            notes = notes + files_left_behind(source, target, app)
        files |= imported_files(target.name, app, notes)
        if "initialModel" in app.spec:
            files[MODEL_FILE] = Path(scratch, MODEL_FILE)
        _write(folder, files)
    click.echo(f"\nThe manifest takes the place of the ServerApp and its {app.strategy}.")
    if notes:
        click.echo("Not carried over, or different here:")
        click.echo("\n".join(f"  - {note}" for note in notes))
    try:
        load_federation(folder / "federation.yaml", warn=warn)
    except ManifestError as error:
        click.echo(f"\nThe manifest does not run until you have settled this:\n{error}")
    else:
        _print_steps(folder, _RUN)


def _write(folder: Path, files: Mapping[str, str | Path]) -> None:
    """Write each text, and copy each file. If any would replace a file of the user's, write none."""
    try:
        taken = [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]
        # The user's own ignore lists are kept, and are no reason to refuse.
        clashes = [name for name in taken if name not in (".gitignore", ".dockerignore")]
        if clashes:
            refuse(f"{folder} has {', '.join(clashes)} already; choose another DIR")
        written = {name: content for name, content in files.items() if name not in taken}
        for name, content in written.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, folder / name)
            else:
                (folder / name).write_text(content, encoding="utf-8")
    except OSError as error:
        refuse(f"cannot write to {folder} ({error.strerror}); choose another DIR")
    for name in taken:
        patterns = ", ".join(str(files[name]).split())
        warn(f"{folder / name} is yours, and was kept; check that it has {patterns}")
    entries = dict.fromkeys(name.partition("/")[0] for name in written)
    click.echo(f"Wrote to {folder}: {', '.join(entries)}")


def _print_steps(folder: Path, *steps: str) -> None:
    click.echo("\nTo train:")
    if folder.resolve() != Path.cwd():
        click.echo(f"  cd {shlex.quote(str(folder))}")
    click.echo("\n".join(f"  {step}" for step in steps))
