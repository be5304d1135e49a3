"""What a sweep searches over: for each config field, a range or a list of choices."""

import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...configs.layers import Layer, all_settings
from ...configs.numbers import OF_THE_LOSS
from ...configs.settings import alternatives
from ...configs.typed_text import as_meant, check_no_thousands
from ...configs.yaml_text import Unquoted, plain
from ...runtime.errors import TroupeError, nearest
from ...runtime.extras import import_extra

Values = dict[str, Any]
_MOST_CHOICES = 10_000
EVEN_TRIALS = 8  # before Optuna proposes any
_FACTOR, _CHANCE_OF_A_NEW_DRAW = 1.25, 0.25


class _Range(NamedTuple):
    low: Any
    high: Any
    is_log: bool


class SearchSpace:
    """It suggests no values twice, and every choice of a field once before any again."""

    def __init__(self, search: Mapping[str, Any], config: Any, agent: str) -> None:
        """`config` has the agent's settings, of which those of its loss say what `loss_settings` takes."""
        self.fields: dict[str, _Range | list[Any]] = {}
        known = all_settings(type(config))
        for written, values in search.items():
            field, dot, key = written.partition(".")
            field = field.replace("-", "_")
            if field in ("seed", "agent"):
                raise TroupeError(f"a sweep does not search over {field}.")
            if field not in known and config.loss and not key and not nearest(field, known):
                raise TroupeError(
                    f"search: {agent} has no setting '{field}'. For your loss's, write {OF_THE_LOSS}.{field}."
                )
            of_the_loss = None
            if field == OF_THE_LOSS and key and "loss" not in search:
                from ...agents.building.users_losses import loss_setting  # loads JAX

                of_the_loss = loss_setting(config, key)

            def convert(value: Any, field: str = field, dot: str = dot, key: str = key, own: Any = of_the_loss) -> Any:
                value = Layer({field + dot + key: value}, "search").convert(known, agent)[field]
                value = value[key] if key else value
                return plain(own.convert(value, f"search: {field}.{key}") if own else value)

            is_text = field in known and str in alternatives(known[field].type)  # a path may hold two dots
            is_range = isinstance(values, str) and ".." in values and not is_text and not re.search(r"[/\\]", values)
            name = field + dot + key
            self.fields[name] = (_read_range if is_range else _read_choices)(name, values, convert)

    def is_log(self, name: str) -> bool:
        return isinstance(field := self.fields[name], _Range) and field.is_log

    def holds(self, name: str, value: Any) -> bool:
        if isinstance(field := self.fields[name], list):
            return value in field
        return type(value) is type(field.low) and field.low <= value <= field.high

    def examples(self, name: str) -> list[Any]:
        """A range's ends, or a few of the choices."""
        field = self.fields[name]
        return _distinct([*field[:3], field[-1]]) if isinstance(field, list) else [field.low, field.high]

    def spread(self, count: int, draws: random.Random) -> list[Values]:
        """A Latin hypercube: each field has one value from each of `count` equal parts of its range."""
        columns = {
            name: [_at(field, (part + draws.random()) / count) for part in draws.sample(range(count), count)]
            for name, field in self.fields.items()
        }
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]

    def perturb(self, values: Values, draws: random.Random) -> Values:
        return {name: _perturb(field, values[name], draws) for name, field in self.fields.items()}

    def is_exhausted(self, trials: Sequence[Mapping[str, Any]]) -> bool:
        return len(_distinct([trial["values"] for trial in trials])) >= math.prod(map(_size, self.fields.values()))

    def suggest(self, trials: Sequence[Mapping[str, Any]], seed: int, sign: int = 1) -> Values:
        """The next values to try, given the `values` and `score` of those tried. Score times `sign` should be high."""
        if not self.fields:
            return {}
        own_seed, tried = (seed * 10_007 + len(trials)) % 2**32, [trial["values"] for trial in trials]
        is_early, draws = len(trials) < EVEN_TRIALS, random.Random(own_seed)
        values = self._evenly(len(trials), seed) if is_early else self._ask_optuna(trials, own_seed, sign)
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
        """A Sobol sequence, since a few random draws often lie close together."""
        from scipy.stats import qmc

        shares = qmc.Sobol(len(self.fields), seed=seed).random(EVEN_TRIALS)[number].tolist()
        return {name: _at(field, share) for (name, field), share in zip(self.fields.items(), shares, strict=True)}

    def _ask_optuna(self, trials: Sequence[Mapping[str, Any]], seed: int, sign: int) -> Values:
        optuna = import_extra("optuna", "sweep", "--search")
        choices = {name: field for name, field in self.fields.items() if isinstance(field, list)}
        distributions = {name: _distribution(optuna, field) for name, field in self.fields.items()}
        study = quiet_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=EVEN_TRIALS)
        )
        scores = [sign * trial["score"] for trial in trials if trial["score"] is not None]
        for trial in trials if scores else []:
            point = {name: choices[name].index(x) if name in choices else x for name, x in trial["values"].items()}
            score = min(scores) - 1 if trial["score"] is None else sign * trial["score"]  # failed, pruned or under way
            study.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=score))
        point = study.ask(distributions).params
        return {name: choices[name][value] if name in choices else value for name, value in point.items()}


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
    """The value that lies this far along, from 0 up to but not including 1."""
    if isinstance(field, list):
        return field[int(share * len(field))]
    low, high = field.low, field.high + isinstance(field.low, int)
    value = low * (high / low) ** share if field.is_log else low + (high - low) * share
    return min(math.floor(value) if isinstance(low, int) else value, field.high)


def _perturb(field: _Range | list[Any], value: Any, draws: random.Random) -> Any:
    """A step up or down that stays inside, or now and then a new draw."""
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


def quiet_study(**options: Any) -> Any:
    optuna = import_extra("optuna", "sweep", "--search")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        return optuna.create_study(**options)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _distribution(optuna: Any, field: _Range | list[Any]) -> Any:
    kinds = optuna.distributions
    if isinstance(field, list):
        return kinds.CategoricalDistribution(range(len(field)))
    kind = kinds.IntDistribution if isinstance(field.low, int) else kinds.FloatDistribution
    return kind(field.low, field.high, log=field.is_log)
