"""Chooses how a sweep's runs share the machine: in turn, in one program, in processes, or on Ray."""

import math
from collections.abc import Collection
from typing import Any

import jax
import psutil

from ...configs.agent import PolicyAndCriticConfig
from ...configs.hyperparameters import OF_THE_LOSS
from ...configs.run import RunConfig
from ...configs.settings import values_of
from ...configs.sweep import SweepConfig
from ...environments.opening import probe_spec
from ...environments.pure.opening import open_pure
from ...environments.specs.spaces import flatten
from ...runtime.errors import TroupeError, readable_size, warn
from ...runtime.references import import_module, is_local, references_in, texts_in
from ...runtime.xla.compiling import is_asked_of_jax
from ...runtime.xla.process import prepare_jax
from ...runtime.xla.threads import for_one_of, usable_cores
from .job_process import InProcesses
from .jobs import InTurn, Runner
from .ray_runner import OnRay, RayRequest
from .together import Together

_BYTES_PER_PROCESS = 600e6
_NEED_THE_HOST = ("actors", "env_workers", "debug")
_RUNS_IN_A_PROGRAM = 8  # by default; with more, Optuna would propose most trials before any had a score


def choose_runner(
    run: RunConfig, config: Any, searched: dict[str, Any], options: SweepConfig, ray: RayRequest | None = None
) -> Runner:
    """Return the runner that suits the runs and the machine. `searched` has each field's range or choices."""
    jobs, vectorize, together = options.jobs, options.vectorize, options.population or options.seeds
    runs = options.population or options.seeds * (options.trials if searched else 1)
    in_turn = InTurn(options.quiet or options.pauses, searched)
    values = values_of(run, config)
    local = next(filter(is_local, texts_in([values, searched])), None)
    if ray:
        if obstacle := local or (vectorize and "--vectorize") or (run.server_address and f"the server at {run.replay}"):
            raise TroupeError(f"runs that Ray starts are processes of their own, and cannot use {obstacle}.")
        for reference in references_in(values) + references_in(searched):  # Ray ships what this process has imported
            import_module(reference.partition(":")[0])
        return OnRay(ray, jobs, searched, run.max_restarts)
    if jobs == 1 and not vectorize:
        return in_turn
    if run.server_address and (jobs or vectorize):
        raise TroupeError(f"runs cannot share the server at {run.replay}. Use --jobs 1, or --replay reverb.")
    prepare_jax(run.devices, run.deterministic)
    has_accelerator = jax.default_backend() != "cpu"
    only_numbers = all(_holds_floats(name, field, config) for name, field in searched.items())
    if vectorize or (vectorize is None and has_accelerator and (runs if only_numbers else together) > 1):
        if not (obstacle := _against_vectorizing(run, searched)):
            by_default = max(together, _RUNS_IN_A_PROGRAM // together * together) if only_numbers else together
            return Together(min(jobs if jobs and jobs > 1 else by_default, runs), searched, only_numbers)
        if vectorize:
            raise TroupeError(f"--vectorize needs runs that are compiled for one device, but {obstacle}.")
    if local:
        if jobs:
            warn(f"other processes cannot import {local}, so the runs take turns.")
        return in_turn
    count = min(jobs or (1 if has_accelerator else _jobs_that_fit(run, config)), runs)
    if count == 1:
        return in_turn
    if count * _BYTES_PER_PROCESS > (memory := psutil.virtual_memory().total):
        raise TroupeError(
            f"--jobs {jobs} starts {count:,} processes of about {readable_size(_BYTES_PER_PROCESS)} each, and this "
            f"machine has {readable_size(memory)} of memory. Lower --jobs, or leave it out."
        )
    return InProcesses(count, for_one_of(count, splits_batches=run.devices > 1 or "devices" in searched), searched)


def _holds_floats(name: str, field: Any, config: Any) -> bool:
    values = field if isinstance(field, list) else field[:2]
    return (hasattr(config, name) or name.startswith(OF_THE_LOSS)) and all(type(each) is float for each in values)


def _against_vectorizing(run: RunConfig, searched: Collection[str]) -> str | None:
    """Return why the runs cannot be one program, if they cannot."""
    if name := next((name for name in _NEED_THE_HOST if getattr(run, name) or name in searched), None):
        return f"this one has {name}"
    if is_asked_of_jax():
        return "JAX has been told to debug"
    if run.uses_reverb:
        return "this one has Reverb"
    if run.devices > 1 or "devices" in searched:
        return "this one has several devices"
    return None if run.dataset or open_pure(run) else f"{run.env} is not written in JAX"


def _jobs_that_fit(run: RunConfig, config: Any) -> int:
    """Return how many runs get a core for each process, and memory for their replay, reckoned without packing."""
    if run.server_address or run.launcher == "ray" or run.devices > 1 or run.dataset:
        return 1
    processes, replay = run.learners + run.replay_shards - 1 + run.actors + run.env_workers * max(run.actors, 1), 0
    if hasattr(config, "replay_size"):
        spec = probe_spec(run)
        step = 2 * sum(part.nbytes for part in flatten(spec.observation, spec.blank_observation(1)))
        length = 1 if isinstance(config, PolicyAndCriticConfig) else getattr(config, "sequence_length", 1)
        replay = min(config.replay_size, run.steps) * length * step
    by_memory = psutil.virtual_memory().available / (processes * _BYTES_PER_PROCESS + 1.25 * replay)
    return max(min(usable_cores() // processes, math.floor(by_memory)), 1)
