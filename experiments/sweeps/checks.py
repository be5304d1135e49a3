"""What is refused before a sweep's first run starts."""

from collections.abc import Collection, Sequence

from ...configs.catalog import config_type
from ...configs.layers import Layer, all_settings
from ...configs.numbers import read_numbers
from ...configs.run import RunConfig
from ...configs.sweep import SweepConfig
from ...runtime.errors import TroupeError
from ...runtime.extras import import_extra
from ..training.launch import settle_run
from .ranking import ONLY_IN_THE_SUMMARY
from .search_space import SearchSpace

_SET_THE_PAUSES = ("steps", "eval_every", "eval_episodes")


def check_runs(run: RunConfig, space: SearchSpace, options: SweepConfig) -> None:
    if not run.evaluates and ("eval_" in options.metric or options.pauses):
        cure = "Leave out --eval-episodes 0" if run.env else "Add --env"
        raise TroupeError(
            f"a sweep ranks runs by their evaluation. {cure}{'' if options.pauses else ', or choose another --metric'}."
        )
    if options.metric in ONLY_IN_THE_SUMMARY and (options.pauses or options.whole_curve):
        raise TroupeError(f"{options.metric} is known only at a run's end. Choose a --metric from metrics.jsonl.")
    if not options.pauses:
        return
    what = "a population" if options.population else "pruning"
    if not 0 < run.eval_period < run.steps:
        raise TroupeError(f"{what} decides at evaluations during a run. Set --eval-every between 1 and --steps.")
    if name := next((name for name in _SET_THE_PAUSES if name in space.fields), None):
        raise TroupeError(f"{what} compares runs at the same steps, so it cannot search over {name}.")
    if run.has_learner_processes or run.server_address:
        raise TroupeError(f"{what} cannot pause learners in other processes, or a server that was started by hand.")
    if options.population and run.target_return is not None:
        raise TroupeError("a population's members all take the same steps. Leave out --target-return.")


def refuse_values_of_searched_fields(
    agent: str, layers: Sequence[Layer], space: SearchSpace, allowed: Collection[str]
) -> None:
    """A search overrides a preset and a file, as a flag does. It must not override a flag in silence.

    `allowed` names the fields that the sweep was given when it began, so that its command keeps working.
    """
    known = all_settings(config_type(agent))
    for layer in (each for each in layers if each.file is None):
        given = layer.convert(known, agent)
        for name, choices in space.fields.items():
            field, _, key = name.partition(".")
            if field in allowed or field not in given or (key and key not in given[field]):
                continue
            value = given[field][key] if key else given[field]
            if name not in ("env", "dataset"):
                raise TroupeError(f"{name} is both set, to {value}, and searched over. Leave out one of the two.")
            if value not in choices:  # every sweep must name one of these
                raise TroupeError(f"{name} is set to {value}, which the search lacks. Set it to one of the choices.")


def check_search(agent: str, layers: Sequence[Layer], space: SearchSpace, options: SweepConfig) -> None:
    """These make the environment, and so take a few seconds."""
    if options.population:
        import_extra("matplotlib", "sweep", "a population's picture")
        _check_members_fit(agent, layers, space)
    elif options.search:
        import_extra("optuna", "sweep", "--search")
    arguments = {name: space.examples(name) for name in space.fields if name.startswith("env_args.")}
    if "env" not in space.fields:
        first = Layer({name: values[0] for name, values in arguments.items()})
        _check_some_work(
            [[*layers, first, Layer({name: value})] for name in arguments for value in arguments[name]], agent
        )


def _check_some_work(candidates: Sequence[Sequence[Layer]], agent: str) -> None:
    """A value that the environment refuses fails only its trial. With a key that it lacks, it refuses them all."""
    errors = []
    for layers in candidates:
        from ...environments.opening import probe_spec

        try:
            probe_spec(settle_run(agent, layers)[0])
            return
        except TroupeError as error:
            errors.append(error)
    if errors:
        raise TroupeError(f"search: {errors[0]}")


def _check_members_fit(agent: str, layers: Sequence[Layer], space: SearchSpace) -> None:
    first = Layer({name: space.examples(name)[0] for name in space.fields})
    read_numbers(first, type(settle_run(agent, layers)[1]), agent, "in a population")
    run, config = settle_run(agent, [*layers, first])

    from ...agents.building.build import plan_run
    from ...environments.pure.opening import open_pure
    from ...runtime.xla.process import prepare_jax
    from ..loops.compiled.design import needs_the_host
    from ..training.changing import check_change

    prepare_jax(run.devices, run.deterministic)
    pure = None if run.dataset or run.actors else open_pure(run)
    plan = plan_run(run, config, pure.spec if pure else None)
    plan.is_compiled = bool(pure or run.dataset) and not needs_the_host(plan)
    for name in space.fields:
        for value in space.examples(name)[1:]:
            try:
                check_change(plan, {name: value})
            except TroupeError as error:
                raise TroupeError(f"in a population, {error}") from None
