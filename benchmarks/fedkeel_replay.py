"""A recorded training as a fedkeel learner."""

from pathlib import Path

from fedkeel import Learner, Result, Site, Task
from replay import Model, Replay, global_file, load


class Replaying(Learner):
    """Returns the site's recorded models."""

    def __init__(self, site: Site) -> None:
        self._recording = Path(site.config["recording"])
        self._replay = Replay(self._recording, site.config["rounds"], site.index, Path(site.config["link"]))

    def initial_model(self) -> Model:
        return load(global_file(self._recording, 0))

    def train(self, model: Model, task: Task) -> Result:
        return Result(model=self._replay.train(model, task.round))
