"""Builds a learner and reads its table, for `fedkeel site check`.

That happens in a process of its own, because a learner changes the working folder and imports what it likes.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from pydantic import TypeAdapter

from fedkeel.api import _MissingMethod
from fedkeel.collaborator.building import build_learner
from fedkeel.collaborator.process.ipc import Build, LearnerSource
from fedkeel.process import describe_exit
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.standing.file import OfferedLearner
from fedkeel.standing.site import Site
from fedkeel.tables.table import to_table
from fedkeel.usercode import describe_exception

_BUILD = TypeAdapter(Build)
_FINDING = "finding"


def try_learner(site: Site, learner: OfferedLearner) -> tuple[bool, str]:
    """Return whether a learner with an entrypoint works with site.yaml's config, and what was found."""
    with tempfile.TemporaryDirectory() as folder:
        source = LearnerSource(
            site=site.file.name,
            entrypoint=learner.entrypoint or "",
            code=site.code,
            state_dir=Path(folder),
            cache_dir=Path(folder, "cache"),
        )
        config = site.file.data_of(learner).config | learner.config
        build = Build(source=source, index=0, count=1, seed=0, config=config, settings=SiteSettings())
        command = [sys.executable, "-P", "-m", __name__]
        code = subprocess.run(
            command, input=_BUILD.dump_json(build, by_alias=True), stdout=sys.__stderr__
        ).returncode
        finding = Path(folder, _FINDING)
        if not finding.exists():
            return False, f"its process {describe_exit(code)}"
        return code == 0, finding.read_text("utf-8")


def _try(build: Build) -> str:
    learner = build_learner(build)
    try:
        table = to_table(learner.table(), "table()", lambda _: False)
    except _MissingMethod:
        return "it can be built"
    finally:
        learner.close()
    return f"it can be built, and its table has {table.rows} rows"


def _main() -> int:
    build = _BUILD.validate_json(sys.stdin.buffer.read())
    finding = build.source.state_dir / _FINDING
    try:
        finding.write_text(_try(build), "utf-8")
    except (Exception, SystemExit) as error:
        finding.write_text(describe_exception(error), "utf-8", errors="replace")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
