from tests.local.conftest import new_project, project  # noqa: F401
from tests.stage import stage  # noqa: F401
