"""Saves what a user's own loop has learned as a run folder."""

import dataclasses
import secrets

from ...agents import Parts
from ...learners import Learner
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ..storage.run_folder import Result, RunFolder
from ..storage.saver import Saver
from .callbacks import Callbacks
from .scoreboard import Scoreboard, checkpoint_trees


def save_run(parts: Parts, learner: Learner, out: PathLike) -> Result:
    """Write a learner from `parts` as a new run folder, for `evaluate`, `load_policy`, `export_policy` and `init_from`.

    It holds the config and one checkpoint, with no metrics and no replay.
    """
    if not isinstance(parts, Parts) or not isinstance(learner, Learner) or learner.compiled is not parts.plan.step:
        raise TroupeError("save_run takes what `build` returned, a learner from parts.learner of that, and a folder.")
    run, folder = dataclasses.replace(parts.plan.run, actors=0), RunFolder(out)
    if parts.is_from_an_instance:  # its id says nothing of its arguments and wrappers
        run = dataclasses.replace(run, env=None)
    board = Scoreboard(run, learner, None, budgets={})
    board.counters.env_steps = board.counters.logged_at = learner.feed.table.env_steps
    with folder.created(run, parts.config):
        folder.record_start(secrets.token_hex(8), learner.compiled.devices.describe())
        trees = checkpoint_trees(parts.plan, learner, board, Callbacks(()).state(), loop=None)
        Saver(folder, run.keep_checkpoints).save(trees, table=None)
        folder.write_summary(result := board.result(folder))
    return result
