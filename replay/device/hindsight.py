"""Hindsight on a ring of steps: a transition gets its new goal when it is drawn, so none is stored twice."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...environments.goals.judge import ACHIEVED, Goals
from ...runtime.fixed_loops import Flag, keep_if
from ..adders import cut_items
from ..hindsight import Audit, relabel, with_goal
from ..items import Item, select
from .steps import RingShape, StepRing, Steps, put_row, zeros


class Episodes(NamedTuple):
    """What hindsight keeps beside the steps."""

    penalty: Any  # these three are [rows, width], as the steps are
    discount: Any
    number: Any  # of the step's episode, among those of its environment that the ring can hold
    latest_row: Any  # by that number and the environment
    current: Any  # [width]: the number of each environment's latest episode


def no_episodes(shape: RingShape) -> Episodes:
    floats, numbers = (zeros(shape.rows + 1, shape.width, like=each) for each in (np.float32(0), np.int32(0)))
    return Episodes(floats, floats, numbers, numbers, np.zeros(shape.width, np.int32))


def note_step(ring: StepRing, steps: Steps, episodes: Episodes, index: jax.Array, found: Audit, due: Flag) -> Episodes:
    """Records a step's episode and audit. Call it before the ring writes that step."""
    row, (rows, width) = ring.row_of(steps, index), (ring.shape.rows, ring.shape.width)
    current = keep_if(due, (episodes.current + steps.ended) % rows, episodes.current)
    latest_row = episodes.latest_row.at[keep_if(due, current, jnp.full(width, rows)), np.arange(width)].set(row)
    penalty, discount, number = put_row(episodes[:3], (found.penalty, found.discount, current), row, due)
    return Episodes(penalty, discount, number, latest_row, current)


def relabelled(ring: StepRing, steps: Steps, episodes: Episodes, ages: jax.Array, key: jax.Array, goals: Goals) -> Item:
    """Returns these items, each with a goal that its episode has reached at its first step or any later one."""
    (start, column), rows = ring.locate(steps, ages), ring.shape.rows
    latest = episodes.latest_row[episodes.number[start, column], column]
    ahead = jnp.minimum((latest - start) % rows, (steps.row - 1 - start) % rows)  # A fault leaves rows uncommitted.
    later = (start + jax.random.randint(key, ages.shape, 0, ahead + 1)) % rows
    goal = ring.observe(steps, ring.place_of(steps.trajectory.next_observation[later, column], column))[ACHIEVED]

    window = ring.windows(steps, start, column)
    achieved = ring.observe(steps, window.next_observation)[ACHIEVED]
    penalty, discount = select((episodes.penalty, episodes.discount), (ring.rows_from(start), column))
    items = cut_items(relabel(window._replace(discount=discount), penalty, achieved, goal, goals), ring.spec)
    return with_goal(ring.with_observations(steps, items), goal)
