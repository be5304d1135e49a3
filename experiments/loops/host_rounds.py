"""Decides how long the host loop's rounds are, and whether its steps are stored on the device."""

import dataclasses
import math

from ...agents.building.plan import Plan
from ...environments.opening import find_stacks
from ...replay.device.table import DeviceTable
from ...replay.footprint import TooLargeError
from ..storage.checkpoints import Checkpoint
from .compiled.design import device_table, items_per_call, needs_a_hosts_table, round_shape

MOST_STEPS = 256  # of each environment, in one round
_MOST_CALLS = 8  # so that Ctrl-C is answered soon
# Threads wait for each other at the end of every round, so theirs are longer.
_MOST_CALLS_WITH_THREADS = 32
_FEWEST_STEPS_WITH_THREADS = 16


@dataclasses.dataclass(frozen=True)
class HostRounds:
    overlap: bool  # of acting and learning
    steps: int  # of each environment, in a steady round
    fewest_steps: int
    most_calls: int

    @classmethod
    def of(cls, plan: Plan) -> "HostRounds":
        run, table = plan.run, plan.agent.table
        overlap, fewest = run.overlap and (not table.on_policy or plan.policy_lag > 0), 1
        if run.actor_threads and overlap and not table.sampling.pace.consumes:
            per_call = items_per_call(plan) / table.sampling.pace.samples_per_insert / plan.width
            fewest = min(_FEWEST_STEPS_WITH_THREADS, max(math.floor(per_call * (_MOST_CALLS_WITH_THREADS - 1)), 1))
        steps = min(max(round_shape(plan).steps, fewest), MOST_STEPS)
        return cls(overlap, steps, fewest, _MOST_CALLS_WITH_THREADS if run.actor_threads else _MOST_CALLS)


def table_on_devices(plan: Plan, checkpoint: Checkpoint | None, may_look: bool) -> DeviceTable | None:
    """Returns None if the host's memory should hold replay. With `may_look`, it may open one more environment.

    One actor on a CPU gains nothing by the store, and would wait for it to compile. A checkpoint's items stay on the
    device only in a ring of the same shape, since a ring of another could not share their frames.
    """
    run, is_saved = plan.run, bool(checkpoint and checkpoint.replay_back_end())
    saved = checkpoint.replay_shape() if checkpoint and is_saved else None
    is_wanted = saved if is_saved else run.actor_threads or plan.step.devices.are_accelerators
    if not is_wanted or run.uses_reverb or run.hindsight or needs_a_hosts_table(plan):
        return None
    stack_axes = find_stacks(run, plan.spec, may_look)
    try:
        table = device_table(plan, stack_axes, HostRounds.of(plan).steps)
    except TooLargeError:
        return None
    return table if saved in (None, table.store.shape) else None
