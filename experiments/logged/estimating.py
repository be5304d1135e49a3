"""`estimate` tells how good a policy is from a dataset alone, with no environment."""

import os
from typing import Any

from ...actors.function_policy import FunctionPolicy
from ...configs.agent import RewardConfig
from ...configs.run import Which
from ...configs.settings import settings_of, whole_number
from ...environments.specs.reading import Reading
from ...environments.specs.spaces import Nest
from ...replay.datasets.loading import load_dataset
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.references import is_scripted
from ...runtime.users_code import showing_users_frames
from ...runtime.xla.process import prepare_jax
from ..results.inferred_spaces import acting_in, check_covers, may_be_inferred
from ..results.loading import load
from ..results.players import name_of_player
from .estimator import Estimator, ReturnEstimate, acting_of, as_taken

__all__ = ["ReturnEstimate", "estimate"]


@showing_users_frames
def estimate(
    folder: Any,
    dataset: PathLike | None = None,
    *,
    discount: float | None = None,
    checkpoint: Which = "last",
    seed: int = 0,
) -> ReturnEstimate:
    """Estimate a policy's discounted return from the first states of a dataset, by fitted Q evaluation.

    `folder` is a run, or a function from one observation to an action. By default, `dataset` and `discount` are the
    run's, and the discount of a policy that has none is 0.99. The result has `mean_return`, `low` and `high`, which
    are None if the data cannot support them.
    """
    seed, field = whole_number(seed, "seed", 0), settings_of(RewardConfig)["discount"]
    discount = None if discount is None else field.convert(discount, "discount")
    plan, vectors = (None, None) if is_scripted(folder) else load(folder, checkpoint)
    if not (name := os.fspath(dataset) if dataset else plan and plan.run.dataset):
        raise TroupeError("from which logs? Add --dataset, with an .npz file or a Minari id.")
    if plan is None or vectors is None:
        prepare_jax()
        data = load_dataset(name, None, None)
        function = FunctionPolicy(name_of_player(folder), data.spec)

        def act(observation: Nest) -> Nest:
            return as_taken(data.spec, function(observation)[0])

    else:
        if plan.run.env is None and may_be_inferred(plan.spec):  # Other data may have a wider range of actions.
            data = load_dataset(name, None, None, Reading.of(plan.run))
            if data.spec.difference(plan.spec, "", ""):
                check_covers(data.spec, plan.spec, name, within_bounds=False)
                plan = acting_in(data.spec, plan)
        else:
            data = load_dataset(name, plan.spec, plan.run.env, Reading.of(plan.run))
        act = acting_of(plan)(vectors)  # type: ignore[assignment]
    usual = getattr(plan.config, "discount", field.default) if plan else field.default
    return Estimator(data.episodes, data.spec, usual if discount is None else discount).estimate(act, seed)
