"""Learning-rate schedules, as in the code of Reddi et al. (https://arxiv.org/abs/2003.00295)."""

import math

from fedkeel.spec.aggregation import Schedule


def scheduled_rate(base: float, schedule: Schedule | None, step: int) -> float:
    """Return the rate after `step` rounds that have changed the model."""
    if schedule is None:
        return base
    if step < schedule.warmup_rounds:
        return base * ((step + 1) / schedule.warmup_rounds)
    elapsed = (step - schedule.warmup_rounds) / (schedule.decay_rounds or 1)
    if schedule.staircase:
        elapsed = math.floor(elapsed)
    rate = schedule.rate or 0.0
    match schedule.decay:
        case "Constant":
            return base
        case "Exponential":
            return base * math.pow(rate, elapsed)
        case "InverseLinear":
            return base / (1 + rate * elapsed)
        case "InverseSqrt":
            return base / math.sqrt(1 + rate * elapsed)
