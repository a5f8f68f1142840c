import itertools
from contextlib import ExitStack

import pytest

from tests.local.conftest import new_project, project  # noqa: F401
from tests.outside.hospital import Hospital
from tests.stage import stage  # noqa: F401


@pytest.fixture
def new_hospital(tmp_path):
    with ExitStack() as stack:
        numbers = itertools.count()
        yield lambda **fields: Hospital(tmp_path / f"hôpital {next(numbers)}", stack).write(**fields)
