from tests.stage import stage  # noqa: F401
