"""One call of a learner on fixed items, alone or as one of two: `python -m one_update ADDRESS INDEX SETTINGS`."""

import contextlib
import dataclasses
import json
import os
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
from kit import small

from troupe.agents import Parts
from troupe.agents.building.plan import plan_run
from troupe.cluster.learner_group import joining
from troupe.cluster.learner_rank import LearnerRank
from troupe.configs.layers import Layer, settle
from troupe.replay import Sample
from troupe.replay.items import select


def update(settings, join):
    settings = dict(settings)
    run, config = settle(settings["agent"], [Layer(small(settings.pop("agent"), **settings))])
    peers = join(run, config)
    parts = Parts(plan_run(run, config, peers=peers))
    table, step = parts.table(), parts.plan.step
    count, random = step.items_per_call * peers.count, np.random.default_rng(0)
    items = jax.tree.map(lambda leaf: (2 * random.random((count, *leaf.shape))).astype(leaf.dtype), table.packer.blank)
    batches = Sample(
        items._replace(version=np.zeros(count, np.int32)), np.zeros(count, np.uint64), random.random(count)
    )
    rows = np.arange(count).reshape(step.schedule.batches_per_call, peers.count, -1)[:, peers.index].ravel()
    table.can_sample, table.sample = lambda *_: True, lambda _: select(batches, rows)
    learner = parts.learner(table)

    def vector():
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(learner.params())])

    return {"before": vector(), "loss": learner.step()["loss"], "after": vector()}


if __name__ == "__main__":
    rank = LearnerRank(int(sys.argv[2]), sys.argv[1])
    try:
        with contextlib.ExitStack() as closing:

            def join(run, config):
                return closing.enter_context(
                    joining(dataclasses.replace(run, actors=1, learners=2), config, rank, None)
                )

            np.savez(f"{rank.index}.npz", **update(json.loads(sys.argv[3]), join))
            Path(f"{rank.index}.gpus").write_text(jax.config.values["jax_cuda_visible_devices"])
    except Exception:
        traceback.print_exc()
    os._exit(0)
