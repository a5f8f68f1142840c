"""Federated learning from one manifest.

The public Python API is the names here, and those in the `__all__` of `fedkeel.metrics`, and of `torch`,
`trainer` and `partition` in `fedkeel.learning`.
Everything else is private and may change in any release.
"""

from fedkeel.api import Ask, Finish, Learner, Result, Round, Site, Task, Update

__all__ = ["Ask", "Finish", "Learner", "Result", "Round", "Site", "Task", "Update"]
