"""Whether a run on an environment written in JAX can be compiled, and the table that it then needs."""

from ....agents.blueprint import Blueprint
from ....replay.device.table import DeviceTable
from ....replay.footprint import check_fits_devices
from ....runtime.seeds import Stream
from .program import Program


def needs_the_host(blueprint: Blueprint) -> str | None:
    """What keeps this run from being compiled, if anything."""
    run, agent, width = blueprint.run, blueprint.agent, blueprint.config.num_envs
    table, schedule = agent.table, agent.schedule
    if run.uses_reverb:
        return f"--replay {run.replay}"
    if agent.side_tables:
        return f"the side table '{next(iter(agent.side_tables))}'"
    if table.has_own_adder:
        return "the agent's own adder"
    batches = schedule.batches_per_call * (1 if schedule.shuffles else blueprint.config.accumulate)
    if table.on_policy and (table.items.period < table.items.length or batches * schedule.batch_size % width):
        return "an on-policy queue that has to drop stale items"
    if width % run.devices:
        return f"num_envs {width}, which does not divide among {run.devices} devices,"
    return None


def device_table(blueprint: Blueprint, program: Program) -> DeviceTable:
    devices, packer = blueprint.step.devices, blueprint.tables.packer()
    check_fits_devices(blueprint.agent.table, packer, program.ring.capacity, devices.count, devices.free_bytes())
    seed = (blueprint.run.seed, Stream.REPLAY)
    return DeviceTable(blueprint.agent.table, packer, program.ring, devices.count, devices.place, seed)
