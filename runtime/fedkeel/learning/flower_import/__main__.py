"""The process that runs a Flower app's code. Its arguments are the app's folder and one for the answer."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import flwr
import numpy as np
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from fedkeel.learning.flower_import import ANSWER_FILE, MODEL_FILE, CannotImport, ImportedApp
from fedkeel.learning.flower_import.app_folder import AppFolder, read_app_folder
from fedkeel.learning.flower_import.interception import Start, run_until_start
from fedkeel.learning.flower_import.own_code import code_around_start, name_of
from fedkeel.learning.flower_import.translation import translate
from fedkeel.storage.tensor_files import write_tensors
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.layout import Layout
from fedkeel.usercode import BadEntrypoint, describe_exception, resolve, users_traceback


def main(folder: Path, scratch: Path) -> NoReturn:
    def answer(content: dict[str, Any]) -> NoReturn:
        # The app may have worked out a setting with numpy.
        (scratch / ANSWER_FILE).write_text(json.dumps(content, default=np.generic.item), "utf-8")
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def answer_with(step: Callable[[], ImportedApp]) -> NoReturn:
        try:
            answer(asdict(step()))
        except (CannotImport, BadEntrypoint, TensorError) as error:
            answer({"error": str(error)})
        except (Exception, SystemExit) as error:
            reason = f"the app failed with {describe_exception(error)}; {_advice(error, folder)}"
            answer({"error": f"{reason}\n\n{users_traceback(error).rstrip()}"})

    def run_app() -> NoReturn:
        app = read_app_folder(folder)
        client = _component(app, app.client_app, ClientApp)
        server = _component(app, app.server_app, ServerApp)
        run_until_start(
            server, app, lambda start: answer_with(lambda: _describe(app, client, server, start, scratch))
        )

    answer_with(run_app)


def _advice(error: BaseException, folder: Path) -> str:
    if isinstance(error, ImportError) and str(error.name).startswith("flwr."):
        return f"it was written for another Flower, so update that import for flwr {flwr.__version__}"
    if isinstance(error, ModuleNotFoundError):
        return f"install the app's dependencies, as with: pip install {shlex.quote(str(folder))}"
    return "make it run under Flower here, then try again"


def _component(app: AppFolder, reference: str, kind: type) -> Any:
    field = f"[tool.flwr.app.components] in {app.folder / 'pyproject.toml'}"
    found = resolve(reference, app.folder, field)
    if not isinstance(found, kind):
        raise CannotImport(f"{reference} is not a {kind.__name__}; check {field}")
    return found


def _describe(
    app: AppFolder, client: ClientApp, server: ServerApp, start: Start, scratch: Path
) -> ImportedApp:
    """Describe the app. This is called while the ServerApp's own functions are on the stack."""
    # Flower would log the messages that its strategy is asked to make, as if a round had begun.
    logging.disable(logging.INFO)
    draft = translate(app, client, start)
    notes = [*draft.notes, *code_around_start(app.folder), *app.notes]
    if name_of(server._lifespan) != "_empty_lifespan":
        notes.append("The ServerApp's lifespan does not run.")
    if start.model:
        Layout.of(start.model)  # This refuses a tensor that a run cannot hold.
        write_tensors(scratch / MODEL_FILE, start.model, ("source", app.server_app))
    elif isinstance(start.strategy, Strategy):
        raise CannotImport("initial_arrays is empty, and a run needs a first model; pass the model's arrays")
    return ImportedApp(
        strategy=type(start.strategy).__name__,
        spec=draft.spec,
        requirements=app.requirements,
        files=app.files,
        notes=notes,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
