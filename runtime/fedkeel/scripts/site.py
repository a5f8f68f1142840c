"""What a script sees: `fedkeel.connect`, its site and its tasks."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedkeel.api import Result, Site
from fedkeel.scripts.link import Link
from fedkeel.scripts.models import InitialModel
from fedkeel.scripts.serving import ScriptTask, Serving

_HOW_TO_RUN = """\
{script} takes its tasks from a federation, so a site has to start it. Name it in a manifest:

  spec:
    learner:
      command: {command}

Then run `fedkeel run federation.yaml`. Add `--logs` to see its output, or `--debug SITE` to debug it."""


@dataclass(frozen=True, kw_only=True)
class ScriptSite(Site):
    """The site that has started this script."""

    _serving: Serving = field(repr=False, compare=False)

    def tasks(self, keep: Iterable[Any] = ()) -> Iterator[ScriptTask]:
        """Yield the site's tasks until the site stops.

        `keep` names what carries over from round to round, such as an optimizer, a scheduler or a random
        generator. Its state is saved with each round's result, and loaded before each task.
        """
        return self._serving.tasks(list(keep))

    def finish(self, result: Result) -> None:
        """Hand in the current task's result. A task that evaluates may be passed over without this."""
        self._serving.finish(result)


def connect(
    initial_model: InitialModel | None = None, *, buffers: Collection[str] | None = None
) -> ScriptSite:
    """Connect a script to the site that has started it. Under torchrun, every rank calls this.

    `initial_model` is model 0, or a function that returns it, which is called when the loop over the tasks
    begins. `task.model` is then nested as that model is, and has tensors of the same framework.

    `buffers` names the tensors that are statistics rather than weights. The default is those of BatchNorm.
    """
    if "FEDKEEL_SITE" not in os.environ:
        command = json.dumps(["python", *sys.orig_argv[1:]], ensure_ascii=False)
        sys.exit(_HOW_TO_RUN.format(script=Path(sys.argv[0]).name, command=command))
    link = Link()
    described = link.receive()["site"]
    cache_dir = Path(described.pop("cache_dir"))
    # The site has made the folder, but only on the machine of rank 0.
    cache_dir.mkdir(parents=True, exist_ok=True)
    return ScriptSite(**described, cache_dir=cache_dir, _serving=Serving(link, initial_model, buffers))
