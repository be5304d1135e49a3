"""The one learner, what agents declare to it, and its gradient helpers."""

from .gradients import PartUpdate, key_per_device, update_part, value_and_grad
from .learner import Learner
from .recipe import BatchSource, Group, Loss, LossInputs, Objective, Prepared, Ratio, Schedule

__all__ = [
    "BatchSource",
    "Group",
    "Learner",
    "Loss",
    "LossInputs",
    "Objective",
    "PartUpdate",
    "Prepared",
    "Ratio",
    "Schedule",
    "key_per_device",
    "update_part",
    "value_and_grad",
]
