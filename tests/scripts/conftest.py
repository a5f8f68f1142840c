import textwrap

import pytest

from fedkeel.collaborator.process.host import LearnerHost
from fedkeel.collaborator.process.ipc import Build, LearnerSource, Run
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.layout import Section
from tests.builders import layout_of
from tests.local.conftest import new_project, project  # noqa: F401

HEAD = "import os, pathlib, sys, time\nimport numpy as np\nimport fedkeel\nfrom fedkeel import Result\n"


def write_script(folder, code):
    (folder / "train.py").write_text(HEAD + textwrap.dedent(code))


@pytest.fixture(autouse=True)
def ranks_stay_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


class Hosted:
    """A site's real learner process and its script, with the test in place of the aggregator."""

    def __init__(self, folder):
        self.folder = folder
        self.host = LearnerHost("a")
        self.command = ("python", "train.py")

    async def do(self, kind, model, round=1, **fields):
        """Return the task's report, and the model that would be uploaded."""
        folders = dict.fromkeys(("code", "state_dir", "cache_dir"), self.folder)
        source = LearnerSource(site="a", command=self.command, **folders)
        build = Build(source=source, index=0, count=1, seed=0, config={}, settings=SiteSettings())
        layout = layout_of(model)
        bundle = Bundle(layout, self.host.inboxes["a"].view(layout.nbytes))
        bundle.fill(Section.MODEL, model)
        done = await self.host.run(build, Run("a", Order(kind, round, **fields), layout.text))
        return done.report, {name: tensor.copy() for name, tensor in bundle[Section.MODEL].items()}

    async def train(self, model, round=1, **fields):
        return await self.do(Kind.TRAIN, model, round, **fields)


@pytest.fixture
async def hosted(tmp_path):
    site = Hosted(tmp_path)
    yield site
    await site.host.close()
