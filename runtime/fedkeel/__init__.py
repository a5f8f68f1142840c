"""Federated learning from one manifest.

The names here and `fedkeel.learning.torch.TorchLearner` are the public Python API. Every other
module is private and may change in any release.
"""

from fedkeel.api import Learner, Result, Site, Task, Update

__all__ = ["Learner", "Result", "Site", "Task", "Update"]
