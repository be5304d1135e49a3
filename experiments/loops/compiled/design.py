"""Decides whether a run can be compiled, and works out the shapes of its round and its stores."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from ....agents.addons.extra_experience import DEMONSTRATIONS, HINDSIGHT
from ....agents.building.plan import Plan
from ....environments.opening import find_stacks
from ....learners.devices import Devices
from ....replay.device.sizing import shape_for_steps
from ....replay.device.store import StoreShape
from ....replay.device.table import DeviceTable
from ....replay.footprint import TooLargeError, bytes_for_store, check_fits_devices, how_many_fit
from ....replay.table_specs import MAIN
from ....runtime.errors import RunsDoNotFitError, readable_size
from ....runtime.seeds import Stream
from .schedule import RoundShape

_MOST_FRAMES = 2**30  # a frame's place is an int32


def needs_the_host(plan: Plan) -> str | None:
    """Names what keeps a run on a dataset or on an environment in JAX from being compiled, if anything does."""
    run, agent = plan.run, plan.agent
    if run.uses_reverb:
        return f"--replay {run.replay}"
    if plan.data:
        if any(objective.limits for objective in agent.objectives.values()):  # the schedule counts on every update
            return "an objective with limits"
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(plan.data.training))
        free = Devices(run.devices).free_bytes()
        return None if how_many_fit(bytes_for_store(size, run.devices, free), free) else "a dataset of this size"
    if agent.policy.annotate:
        return "a teacher in plain Python"
    if obstacle := needs_a_hosts_table(plan):
        return obstacle
    if run.hindsight and not plan.goals().can_be_traced(plan.spec.blank_observation(1), run.info):
        return "a compute_reward or compute_terminated that JAX cannot trace"
    return None


def needs_a_hosts_table(plan: Plan) -> str | None:
    """Names what keeps this run's steps out of a store on the device, if anything does."""
    run, agent, schedule, width = plan.run, plan.agent, plan.schedule, plan.width
    table, added = agent.table, {DEMONSTRATIONS: run.demonstrations, HINDSIGHT: run.hindsight}
    if own := next((name for name in agent.side_tables if not added.get(name)), None):
        return f"the side table '{own}'"
    if table.has_own_adder:
        return "the agent's own adder"
    batches = schedule.batches_per_call * (1 if schedule.shuffles else plan.config.accumulate)
    if table.on_policy and (table.items.period < table.items.length or batches * schedule.batch_size % width):
        return "an on-policy queue that has to drop stale items"
    if width % run.devices:
        return f"num_envs {width} on {run.devices} devices"
    if agent.side_tables and plan.batch_rows[MAIN] < 1:
        return f"a batch that is too small to share out on {run.devices} devices"
    return None


def items_per_call(plan: Plan) -> int:
    """Returns how many items of the main table one call of the learner takes, on all devices together."""
    return plan.batch_rows[MAIN] * plan.run.devices * plan.schedule.batches_per_call


def round_shape(plan: Plan) -> RoundShape:
    table, width = plan.tables.specs[MAIN], plan.width
    per_call = items_per_call(plan), plan.step.updates_per_call
    return RoundShape.of(plan.run, table.sampling.pace, width, table.items.period, *per_call)


def compiled_table(plan: Plan) -> DeviceTable:
    env = plan.traced_environment
    stack_axes = find_stacks(plan.run, env.spec, may_look=False) if env else ()
    return device_table(plan, stack_axes, round_shape(plan).steps)


def device_table(plan: Plan, stack_axes: Sequence[int | None], most_steps: int) -> DeviceTable:
    """Makes a table that takes up to `most_steps` at once. It allocates nothing yet, but must fit the device."""
    specs, devices = plan.tables.specs, plan.step.devices
    shapes = dict.fromkeys(specs, StoreShape(1))  # hindsight's stays empty, since it draws from the main one
    for name, items in ((MAIN, plan.data and plan.data.training), (DEMONSTRATIONS, plan.demonstrations)):
        shapes |= {name: StoreShape(items.size, items.size)} if items else {}
    if plan.width:
        shapes[MAIN] = shape_for_steps(
            specs[MAIN],
            plan.tables.blank,
            stack_axes,
            devices=devices.count,
            width=plan.width // devices.count,
            most_steps=most_steps,
            per_draw=items_per_call(plan) // devices.count,
            has_goals=plan.run.hindsight > 0,
        )

    def table(name: str, sides: dict[str, DeviceTable] | None = None) -> DeviceTable:
        check = functools.partial(check_fits_devices, specs[name].sampling, devices.count, devices.free_bytes())
        seed = (plan.run.seed, Stream.REPLAY)
        return DeviceTable(specs[name], plan.tables.packer(), shapes[name], devices.count, seed, check, sides)

    main = table(MAIN, {name: table(name) for name in specs if name != MAIN})
    if (ring := shapes[MAIN].ring) and ring.frame_rows * ring.width > _MOST_FRAMES:
        raise TooLargeError(f"a device holds at most {_MOST_FRAMES:,} observations. Lower replay_size.")
    return main


def check_runs_fit(plan: Plan, table: DeviceTable, count: int) -> None:
    """Each run needs its stores, the learner's state before and after a call, and room for an update."""
    step, free = plan.step, plan.step.devices.free_bytes()
    stores = sum(each.bytes_on_a_device for each in table.tables.values())
    state = sum(leaf.size * np.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(step.shapes))
    needed = bytes_for_store(stores, step.devices.count, free) + 3 * state + step.bytes_for_batches
    if count > 1 and count > (fitting := how_many_fit(needed, free)):
        raise RunsDoNotFitError(
            f"{count:,} runs at once do not fit the device, since each needs {readable_size(needed)}. "
            + (f"Add --jobs {fitting}, which fits, or" if fitting > 1 else "Add --no-vectorize, or")
            + " lower replay_size or num_envs."
        )
