"""A sweep searches over a range or a list of choices for each of some settings."""

import functools
import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...configs.hyperparameters import OF_THE_LOSS
from ...configs.layers import Layer, all_settings
from ...configs.run import RunConfig
from ...configs.settings import Setting, alternatives
from ...configs.typed_text import as_meant, check_no_thousands
from ...configs.yaml_text import Unquoted, plain
from ...runtime.errors import TroupeError, import_extra, nearest, suggestion
from ...runtime.references import resolve

Values = dict[str, Any]
_MOST_CHOICES = 10_000
EVEN_TRIALS = 8  # before Optuna proposes any
_FACTOR, _CHANCE_OF_A_NEW_DRAW = 1.25, 0.25


class _Range(NamedTuple):
    low: Any
    high: Any
    is_log: bool


class SearchSpace:
    """Proposes values. It proposes no combination twice, and every choice of a field once before any again."""

    def __init__(self, search: Mapping[str, Any], config: Any, agent: str) -> None:
        """`config` has the agent's settings, of which those of its loss say what `loss_settings` takes."""
        self.fields: dict[str, _Range | list[Any]] = {}
        known = all_settings(type(config))
        for written, values in search.items():
            field, dot, key = written.partition(".")
            name = (field := field.replace("-", "_")) + dot + key
            if field in ("seed", "agent", "add"):
                raise TroupeError(f"a sweep does not search over {field}.")
            if field not in known and config.loss and not key and not nearest(field, known):
                hint = f"For your loss's, write {OF_THE_LOSS}.{field}."
                raise TroupeError(f"search: {agent} has no setting '{field}'. {hint}")
            of_the_loss = None
            if field == OF_THE_LOSS and key and "loss" not in search:
                from ...agents.building.users_losses import loss_setting  # this loads JAX

                of_the_loss = loss_setting(config, key)
            convert = functools.partial(_convert, name, known, agent, of_the_loss)
            is_text = field in known and str in alternatives(known[field].type)  # a path may hold two dots
            if isinstance(values, str) and values.startswith("log:") and ".." not in values and not is_text:
                raise TroupeError(f"search: {name}={values} is no range. Write log:LOW..HIGH, with two dots.")
            is_range = isinstance(values, str) and ".." in values and not is_text and not re.search(r"[/\\]", values)
            self.fields[name] = (_read_range if is_range else _read_choices)(name, values, convert)

    def is_log(self, name: str) -> bool:
        return isinstance(field := self.fields[name], _Range) and field.is_log

    def holds(self, name: str, value: Any) -> bool:
        if isinstance(field := self.fields[name], list):
            return value in field
        return type(value) is type(field.low) and field.low <= value <= field.high

    def examples(self, name: str) -> list[Any]:
        """Return a range's ends, or a few of the choices."""
        field = self.fields[name]
        return _distinct([*field[:3], field[-1]]) if isinstance(field, list) else [field.low, field.high]

    def spread(self, count: int, draws: random.Random) -> list[Values]:
        """Draw a Latin hypercube: each field has one value from each of `count` equal parts of its range."""
        columns = {
            name: [_at(field, (part + draws.random()) / count) for part in draws.sample(range(count), count)]
            for name, field in self.fields.items()
        }
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]

    def perturb(self, values: Values, draws: random.Random) -> Values:
        return {name: _perturb(field, values[name], draws) for name, field in self.fields.items()}

    def is_exhausted(self, tried: list[Values]) -> bool:
        return len(_distinct(tried)) >= math.prod(map(_size, self.fields.values()))

    def suggest(self, tried: list[Values], scores: Sequence[float | None], seed: int) -> Values:
        """Return the next values to try. Higher `scores` are better, and the first `EVEN_TRIALS` need none."""
        if not self.fields:
            return {}
        number = len(tried)
        draws = random.Random(own_seed := (seed * 10_007 + number) % 2**32)
        values = self._evenly(number, seed) if number < EVEN_TRIALS else self._ask_optuna(tried, scores, own_seed)
        for name, field in self.fields.items():
            used = [each[name] for each in tried]
            untried = [choice for choice in field if choice not in used] if isinstance(field, list) else []
            if untried and values[name] not in untried:
                values[name] = draws.choice(untried)
        while values in tried:  # move one field at a time, to stay near what Optuna favours
            name = draws.choice(list(self.fields))
            values[name] = _at(self.fields[name], draws.random())
        return values

    def _evenly(self, number: int, seed: int) -> Values:
        """Take a point of a Sobol sequence, since a few random draws often lie close together."""
        from scipy.stats import qmc

        shares = qmc.Sobol(len(self.fields), seed=seed).random(EVEN_TRIALS)[number].tolist()
        return {name: _at(field, share) for (name, field), share in zip(self.fields.items(), shares, strict=True)}

    def _ask_optuna(self, tried: list[Values], scores: Sequence[float | None], seed: int) -> Values:
        """Ask Optuna's TPE sampler. To it, a trial that has failed, was pruned or is under way is worse than any."""
        optuna = import_extra("optuna", "sweep", "--search")
        choices = {name: field for name, field in self.fields.items() if isinstance(field, list)}
        distributions = {name: _distribution(optuna, field) for name, field in self.fields.items()}
        study = optuna_study(1, sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=EVEN_TRIALS))
        known = [score for score in scores if score is not None]
        for values, score in zip(tried, scores, strict=True) if known else ():
            point = {name: choices[name].index(value) if name in choices else value for name, value in values.items()}
            value = min(known) - 1 if score is None else score
            study.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=value))
        point = study.ask(distributions).params
        return {name: choices[name][value] if name in choices else value for name, value in point.items()}


def _convert(name: str, known: Mapping[str, Setting], agent: str, of_the_loss: Setting | None, value: Any) -> Any:
    """Return a searched value as the run's config would hold it."""
    field, _, key = name.partition(".")
    value = Layer({name: value}, "search").convert(known, agent)[field]
    value = value[key] if key else value
    return plain(of_the_loss.convert(value, f"search: {name}") if of_the_loss else value)


def _read_range(name: str, text: str, convert: Callable[[Any], Any]) -> _Range:
    is_log = text.startswith("log:")
    low, high = (convert(Unquoted(end)) for end in text.removeprefix("log:").split("..", 1))
    if not all(type(bound) in (int, float) for bound in (low, high)) or low > high or (is_log and low <= 0):
        raise TroupeError(f"search: {name}={text} must run from a lower number to a higher, above 0 with log:.")
    return _Range(low, high, is_log) if type(low) is type(high) else _Range(float(low), float(high), is_log)


def _read_choices(name: str, values: Any, convert: Callable[[Any], Any]) -> list[Any]:
    if isinstance(values, str):
        try:
            listed = as_meant(Unquoted(values)) if values.startswith("(") else None
            values = listed if isinstance(listed, list) else [Unquoted(part.strip()) for part in values.split(",")]
            check_no_thousands(values)
        except ValueError as error:
            raise TroupeError(f"search: the choices of {name} are ambiguous.{error}") from None
    if isinstance(values, range | list | tuple) and values[_MOST_CHOICES:]:
        raise TroupeError(f"search: {name} may have at most {_MOST_CHOICES:,} choices. Give a range, as LOW..HIGH.")
    options = list(values) if isinstance(values, range) else plain(values) if hasattr(values, "tolist") else values
    if not (choices := _distinct(list(map(convert, options if isinstance(options, list | tuple) else [options])))):
        raise TroupeError(f"search: {name} has no choices.")
    return choices


def _distinct(values: list[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _size(field: _Range | list[Any]) -> float:
    if isinstance(field, list):
        return len(field)
    return field.high - field.low + 1 if isinstance(field.low, int) or field.low == field.high else math.inf


def _at(field: _Range | list[Any], share: float) -> Any:
    """Return the value that lies this far along, from 0 up to but not including 1."""
    if isinstance(field, list):
        return field[int(share * len(field))]
    low, high = field.low, field.high + isinstance(field.low, int)
    value = low * (high / low) ** share if field.is_log else low + (high - low) * share
    return min(math.floor(value) if isinstance(low, int) else value, field.high)


def _perturb(field: _Range | list[Any], value: Any, draws: random.Random) -> Any:
    """Take a step up or down that stays inside the field, or now and then draw anew."""
    if draws.random() < _CHANCE_OF_A_NEW_DRAW:
        return _at(field, draws.random())
    if isinstance(field, list):
        order = sorted(field, key=lambda each: -math.inf if each is None else each)
        place = order.index(value)
        steps = order[max(place - 1, 0) : place + 2]
    else:
        tenth = (field.high - field.low) / 10
        steps = [value / _FACTOR, value * _FACTOR] if field.is_log else [value - tenth, value + tenth]
        steps = [math.floor(steps[0]), math.ceil(steps[1])] if isinstance(field.low, int) else steps
        steps = [min(max(each, field.low), field.high) for each in steps]
    return draws.choice([each for each in steps if each != value] or [value])


def optuna_study(sign: int, **options: Any) -> Any:
    """Make a study in memory, in silence. Its name is fixed, since Hyperband deals trials to brackets by the name."""
    optuna = import_extra("optuna", "sweep", "--search")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        return optuna.create_study(study_name="troupe", direction="maximize" if sign > 0 else "minimize", **options)
    finally:
        optuna.logging.set_verbosity(verbosity)


def make_pruner(name: str, run: RunConfig) -> Any:
    """Return one of Optuna's pruners. It sees a trial's mean score, and as its step the number of evaluations."""
    pruners = import_extra("optuna", "sweep", "--prune").pruners
    built_in = {
        "median": pruners.MedianPruner(),
        "halving": pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
        "hyperband": pruners.HyperbandPruner(1, run.steps // run.eval_period, reduction_factor=2),
    }
    if ":" not in name and name not in built_in:
        raise TroupeError(f"there is no pruner '{name}'.{suggestion(name, [*built_in, 'MODULE:NAME'])}")
    if not isinstance(pruner := built_in.get(name) or resolve(name), pruners.BasePruner):
        raise TroupeError(f"pruner {name} must be an instance of one of Optuna's pruners, as in PercentilePruner(25).")
    return pruner


def _distribution(optuna: Any, field: _Range | list[Any]) -> Any:
    kinds = optuna.distributions
    if isinstance(field, list):
        return kinds.CategoricalDistribution(range(len(field)))
    kind = kinds.IntDistribution if isinstance(field.low, int) else kinds.FloatDistribution
    return kind(field.low, field.high, log=field.is_log)
