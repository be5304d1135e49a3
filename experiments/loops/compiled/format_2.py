"""Reads the compiled loop's state from checkpoints of format 2, which kept unfinished items in a window."""

from typing import Any

import jax
import numpy as np

from ....actors.scanned import Acting, StepCount
from ....agents.building.plan import Plan
from ....environments.episodes.tally import Tally
from ....replay.device.table import DeviceTable
from ....replay.items import Sequences, Trajectory, select
from .round import RunStreams


def holds_episodes(saved: dict[str, Any]) -> bool:
    return "compiled" in saved


def migrate(
    saved: dict[str, Any],
    shapes: tuple[RunStreams, Acting],
    count: StepCount,
    plan: Plan,
    table: DeviceTable,
    env_steps: int,
) -> list[np.ndarray]:
    """Returns the leaves of the streams and episodes, or none if they do not fit. The window goes into `table`."""
    streams, (_, environments, policy_state, first) = shapes
    tally, keys, blank_step = environments.tally, plan.run.info, plan.blank_step
    old = (streams, environments._replace(tally=tally[:2]), policy_state, first, blank_step, dict.fromkeys(keys, 0))  # type: ignore[arg-type]
    if len(saved["compiled"]) != len(jax.tree.leaves(old)) or saved["compiled"][0].shape != streams.start.shape:
        return []
    streams, environments, policy_state, first, window, sums = jax.tree.unflatten(
        jax.tree.structure(old), saved["compiled"]
    )
    info_sums = np.zeros(tally.info_sums.shape, np.float32)
    for column, key in enumerate(keys):
        info_sums[..., column] = sums[key]
    returns, lengths = environments.tally
    tally = Tally(returns, lengths, info_sums, np.full(tally.latest_info.shape, np.nan, np.float32))
    if saved["filled"] and table.env_steps == env_steps:
        _write_window(table, window, saved["filled"])
    return jax.tree.leaves((streams, Acting(count, environments._replace(tally=tally), policy_state, first)))


def _write_window(table: DeviceTable, window: Trajectory, filled: int) -> None:
    """Stores the window's steps, which are too few to complete an item."""
    ring = table.store.ring

    def write(steps: Any, window: Trajectory) -> Any:
        def write_one(time: jax.Array, steps: Any) -> Any:
            step = select(window, (slice(None), time) if isinstance(ring.spec, Sequences) else time)
            return ring.write(steps, time, step, True)

        return ring.commit(jax.lax.fori_loop(0, filled, write_one, steps), np.int32(filled))[0]  # type: ignore[arg-type]

    contents = table.contents()
    table.hold(contents._replace(steps=jax.device_get(jax.jit(jax.vmap(write))(contents.steps, window))))
