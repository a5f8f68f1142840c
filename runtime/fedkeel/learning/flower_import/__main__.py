"""The process that runs a Flower app's code. Its arguments are the app's folder and one for the answer."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedkeel.learning.flower_import import ANSWER_FILE, MODEL_FILE, CannotImport, ImportedApp
from fedkeel.learning.flower_import.app_folder import AppFolder, read_app_folder
from fedkeel.learning.flower_import.interception import Start, run_until_start
from fedkeel.learning.flower_import.own_code import code_around_start
from fedkeel.learning.flower_import.translation import translate
from fedkeel.storage.tensor_files import write_tensors
from fedkeel.usercode import BadEntrypoint, describe_exception, resolve, users_traceback


def main(folder: Path, scratch: Path) -> NoReturn:
    def answer(content: dict[str, Any]) -> NoReturn:
        (scratch / ANSWER_FILE).write_text(json.dumps(content), "utf-8")
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def answer_with(step: Callable[[], ImportedApp]) -> NoReturn:
        try:
            answer(asdict(step()))
        except (CannotImport, BadEntrypoint) as error:
            answer({"error": str(error)})
        except (Exception, SystemExit) as error:
            advice = "make it run under Flower here, then try again"
            if isinstance(error, ModuleNotFoundError):
                advice = f"install the app's dependencies, as with: pip install {folder}"
            reason = f"the app failed with {describe_exception(error)}; {advice}"
            answer({"error": f"{reason}\n\n{users_traceback(error).rstrip()}"})

    def run_app() -> NoReturn:
        app = read_app_folder(folder)
        client = _component(app, app.client_app, ClientApp)
        server = _component(app, app.server_app, ServerApp)
        run_until_start(
            server, app, lambda start: answer_with(lambda: _describe(app, client, start, scratch))
        )

    answer_with(run_app)


def _component(app: AppFolder, reference: str, kind: type) -> Any:
    field = f"[tool.flwr.app.components] in {app.folder / 'pyproject.toml'}"
    found = resolve(reference, app.folder, field)
    if not isinstance(found, kind):
        raise CannotImport(f"{reference} is not a {kind.__name__}; check {field}")
    return found


def _describe(app: AppFolder, client: ClientApp, start: Start, scratch: Path) -> ImportedApp:
    """Describe the app. This is called while the ServerApp's own functions are on the stack."""
    draft = translate(app, client, start)
    if start.model:
        write_tensors(scratch / MODEL_FILE, start.model, ("source", app.server_app))
    return ImportedApp(
        strategy=type(start.strategy).__name__,
        spec=draft.spec,
        requirements=app.requirements,
        files=app.files,
        notes=[*draft.notes, *code_around_start(app.folder), *app.notes],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
