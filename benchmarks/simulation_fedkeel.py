"""Workload X as a fedkeel learner."""

import torch

import simulation_task as task
from fedkeel import Learner, Site
from fedkeel.learning.torch import TorchLearner


def build(site: Site) -> Learner:
    return TorchLearner(
        task.first_network(),
        loss=torch.nn.functional.cross_entropy,
        optimizer=task.sgd,
        train_data=task.loader_of(site.index),
    )
