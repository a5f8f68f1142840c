from tests.local.conftest import new_project, project  # noqa: F401
from tests.outside.conftest import new_hospital  # noqa: F401
from tests.stage import stage  # noqa: F401
