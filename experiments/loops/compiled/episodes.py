"""Finished episodes are summed on the device, so that the host reads a few numbers however many there were."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....environments.info import SUCCESS
from ....environments.pure.batch import BatchStep
from ....environments.pure.traced import TracedEnvironment
from ..loop import Report

Sums = dict[str, Any]  # each with a number for every environment


def no_episodes(env: TracedEnvironment, count: int) -> Sums:
    names = ["count", "return", "length", *(["success_rate"] if SUCCESS in env.reported else [])]
    names += [f"{kind}/{key}" for key in env.info_keys for kind in ("info", "info_last")]
    return dict.fromkeys(names, jnp.zeros(count, jnp.float32))


def add_step(sums: Sums, unfinished: Sums, step: BatchStep) -> tuple[Sums, Sums]:
    """`unfinished` has the sum of each key of the info over the episode so far."""
    unfinished = {key: total + step.info[key] for key, total in unfinished.items()}
    values: Sums = {"count": 1.0, "return": step.episode_return, "length": step.episode_length}
    for key, total in unfinished.items():
        values |= {f"info/{key}": total, f"info_last/{key}": step.info[key]}
    if "success_rate" in sums:
        values["success_rate"] = step.info[SUCCESS]
    sums = {name: total + jnp.where(step.last, values[name], 0) for name, total in sums.items()}
    return sums, jax.tree.map(lambda total: jnp.where(step.last, 0, total), unfinished)


def report_of(sums: Sums, env_steps: int) -> Report:
    totals = {name: float(np.sum(each, dtype=np.float64)) for name, each in sums.items()}
    if not (count := int(totals.pop("count"))):
        return Report(env_steps)
    means = {name: total / count for name, total in totals.items()}
    return Report(env_steps, [(means.pop("return"), means.pop("length"), means)], episodes_each=count)
