from contextlib import ExitStack, closing

import pytest

from tests.standing.coordinator import Coordinator
from tests.standing.member import Member
from tests.standing.offering import SiteFolder


@pytest.fixture
def folder(tmp_path):
    return SiteFolder(tmp_path / "hôpital")


@pytest.fixture
def coordinator(tmp_path):
    with closing(Coordinator(tmp_path / "coordinator")) as coordinator:
        yield coordinator


@pytest.fixture
def new_member(tmp_path, coordinator):
    """Makes a site that has enrolled."""
    with ExitStack() as stack:

        def new(name="zurich", **fields):
            member = Member(tmp_path / f"hôpital {name}", name, stack).write(**fields)
            member.enrol(coordinator.invite(name).to_text())
            return member

        yield new
