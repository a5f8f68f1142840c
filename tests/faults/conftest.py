from contextlib import AsyncExitStack

import pytest

from tests.faults.rig import Rig
from tests.local.conftest import new_project, project  # noqa: F401
from tests.stage import stage  # noqa: F401


@pytest.fixture
async def rig(tmp_path):
    async with AsyncExitStack() as stack:
        yield Rig(tmp_path, stack)
