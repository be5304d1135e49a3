"""Loads the update that stopped a run."""

import dataclasses

import jax
import numpy as np

from ...agents.building.loss_arguments import LossArguments, arguments_on
from ...agents.building.plan import plan_run
from ...environments.specs.spec import EnvironmentSpec
from ...learners.debugging.eager import zeros_like
from ...learners.debugging.saved_update import FAILED_UPDATE, read_update
from ...learners.sgd_step import SGDStep, update_inputs
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.users_code import showing_users_frames
from ...runtime.xla.process import prepare_jax
from ..storage.checkpoints import newest_checkpoint
from ..storage.run_folder import RunFolder


@showing_users_frames
def failed_update(folder: PathLike, *, objective: str | None = None) -> LossArguments:
    """Return what the loss of `objective`, by default the agent's first, got in the update that stopped a run.

    The `prepare` steps run again, and `step.raw_batch` is the batch as replay gave it.
    """
    run_folder = RunFolder(folder)
    run, config = run_folder.load_configs()
    if not (path := run_folder.path / FAILED_UPDATE).exists():
        raise TroupeError(f"{run_folder.path} has no {FAILED_UPDATE}, so no update of it has failed.")
    prepare_jax()
    checkpoint = newest_checkpoint(run_folder.checkpoints)
    spec = EnvironmentSpec.from_json(checkpoint.read("policy")["spec"]) if checkpoint else None
    plan = plan_run(dataclasses.replace(run, debug=False), config, spec, spec)
    blank = zeros_like(jax.eval_shape(SGDStep(plan.agent, None).init, np.zeros(2, np.uint32)))
    inputs = read_update(path, update_inputs(blank, plan.tables.blank, 0.0))
    items, progress = inputs.pop("batch"), inputs.pop("progress")
    return arguments_on(plan, blank._replace(**inputs), items, progress, objective)
