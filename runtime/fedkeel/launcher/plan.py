"""What the launcher is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from fedkeel.launcher.given_learner import GivenLearner
from fedkeel.spec.schema import Federation


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The manifest and the options that `fedkeel run` or `fedkeel.run` was given."""

    federation: Federation
    code: Path
    output: Path
    fresh: bool = False
    tensorboard: bool = False
    metrics_port: int | None = None
    workers: int | None = None
    listen: tuple[str, int] | None = None
    logs: bool = False
    debug: str | None = None
    """The site whose learner gets the terminal."""
    learner: GivenLearner | None = None
