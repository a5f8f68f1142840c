"""`fedkeel report`: turns runs into an HTML page, CSV or TensorBoard events."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedkeel.cli.inputs import refuse, require_packages, warn

if TYPE_CHECKING:
    from fedkeel.reports.runs import Run


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="[default: report.html; with --csv, standard output]",
)
@click.option(
    "--csv", "as_csv", is_flag=True, help="Write the figures as CSV instead of a page, as a FILE.csv does."
)
@click.option("--tensorboard", is_flag=True, help="Write TensorBoard events to DIR/tensorboard instead.")
def report(folders: tuple[Path, ...], output: Path | None, as_csv: bool, tensorboard: bool) -> None:
    """Compare runs on one HTML page that needs no network.

    A DIR is the output of `fedkeel run` or of `kubectl fedkeel fetch`, or a folder of those. Runs may still
    be under way.

    \b
    Examples:
      fedkeel report runs
      fedkeel report runs/mine --csv > figures.csv
    """
    if tensorboard and (as_csv or output):
        raise click.UsageError("--tensorboard goes with neither --csv nor --output")
    if output and output.suffix.lower() == ".csv":
        as_csv = True
    if tensorboard:
        require_packages("--tensorboard", "tensorboard", "tensorboard")
    elif not as_csv:
        require_packages("the page", "report", "plotly", "jinja2")

    from fedkeel.reports.cautions import cautions_about
    from fedkeel.reports.figures import write_csv
    from fedkeel.reports.runs import BadRun, load_runs
    from fedkeel.reports.tensorboard import NoPlace
    from fedkeel.text import printable

    try:
        runs = load_runs(folders, warn)
        for caution in cautions_about(runs):
            warn(printable(caution))
        if tensorboard:
            for run in runs:
                _write_events(run)
        elif as_csv and not output:
            write_csv(runs, sys.stdout)
        elif as_csv and output:
            with output.open("w", encoding="utf-8", errors="replace", newline="") as file:
                write_csv(runs, file)
        else:
            from fedkeel.reports.page import render

            output = output or Path("report.html")
            output.write_text(render(runs), "utf-8", errors="replace")
            click.echo(click.format_filename(output))
    except (BadRun, NoPlace) as error:
        refuse(error)
    except BrokenPipeError:
        raise
    except OSError as error:
        refuse(f"cannot write {error.filename or output} ({error.strerror}); choose another place")


def _write_events(run: "Run") -> None:
    from fedkeel.launcher.workspace import is_under_way
    from fedkeel.reports.tensorboard import FOLDER, Events, has_events

    # A run that is under way may be adding to its own event file, so that file is not replaced.
    if not (has_events(run.folder) and is_under_way(run.folder)):
        with Events(run.folder) as events:
            events.add(run.history)
    click.echo(click.format_filename(run.folder / FOLDER))
