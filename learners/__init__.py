"""The one learner, what agents declare to it, and its gradient helpers."""

from .gradients import PartUpdate, key_per_device, update_part, value_and_grad
from .learner import Learner
from .recipe import Group, Loss, LossInputs, Objective, Prepared, Ratio, Schedule

__all__ = [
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
