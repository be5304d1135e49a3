"""What a sweep searches over: for each config field, a range or a list of choices."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...configs.layers import Layer
from ...configs.settings import Setting, alternatives
from ...configs.typed_text import as_meant, check_no_thousands
from ...configs.yaml_text import Unquoted, plain
from ...runtime.errors import TroupeError
from ...runtime.extras import import_extra

Values = dict[str, Any]
_MOST_CHOICES = 10_000


class _Range(NamedTuple):
    low: Any
    high: Any
    is_log: bool


class SearchSpace:
    """It suggests no values twice, and every choice of a field once before any again."""

    def __init__(self, search: Mapping[str, Any], known: Mapping[str, Setting], agent: str) -> None:
        self._optuna = import_extra("optuna", "sweep", "--search") if search else None
        self.fields: dict[str, _Range | list[Any]] = {}
        for written, values in search.items():
            name = written.replace("-", "_")
            if name in ("seed", "agent"):
                raise TroupeError(f"a sweep does not search over {name}.")

            def convert(value: Any, name: str = name) -> Any:
                return plain(Layer({name: value}, "search").convert(known, agent)[name])

            is_text = name in known and str in alternatives(known[name].type)  # a path may hold two dots
            is_range = isinstance(values, str) and ".." in values and not is_text
            self.fields[name] = (_read_range if is_range else _read_choices)(name, values, convert)

    def is_exhausted(self, trials: Sequence[Mapping[str, Any]]) -> bool:
        return len(_distinct([trial["values"] for trial in trials])) >= math.prod(map(_size, self.fields.values()))

    def suggest(self, trials: Sequence[Mapping[str, Any]], seed: int) -> Values:
        """The next values to try, given the `values` and `score` of those tried."""
        seed, tried = (seed * 10_007 + len(trials)) % 2**32, [trial["values"] for trial in trials]
        values, draws = self._ask_optuna(trials, seed) if self.fields else {}, random.Random(seed)
        for name, field in self.fields.items():
            used = [each[name] for each in tried]
            untried = [choice for choice in field if choice not in used] if isinstance(field, list) else []
            if untried and values[name] not in untried:
                values[name] = draws.choice(untried)
        while values in tried:  # move one field at a time, to stay near what Optuna favours
            name = draws.choice(list(self.fields))
            values[name] = _draw(self.fields[name], draws)
        return values

    def _ask_optuna(self, trials: Sequence[Mapping[str, Any]], seed: int) -> Values:
        optuna: Any = self._optuna
        choices = {name: field for name, field in self.fields.items() if isinstance(field, list)}
        distributions = {name: _distribution(optuna, field) for name, field in self.fields.items()}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
        finally:
            optuna.logging.set_verbosity(verbosity)
        scores = [trial["score"] for trial in trials if trial["score"] is not None]
        for trial in trials if scores else []:
            point = {name: choices[name].index(x) if name in choices else x for name, x in trial["values"].items()}
            score = min(scores) - 1 if trial["score"] is None else trial["score"]  # steers away from failures
            study.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=score))
        point = study.ask(distributions).params
        return {name: choices[name][value] if name in choices else value for name, value in point.items()}


def _read_range(name: str, text: str, convert: Callable[[Any], Any]) -> _Range:
    is_log = text.startswith("log:")
    low, high = map(convert, text.removeprefix("log:").split("..", 1))
    if not all(type(bound) in (int, float) for bound in (low, high)) or low > high or (is_log and low <= 0):
        raise TroupeError(f"search: {name}={text} must run from a lower number to a higher, above 0 with log:.")
    return _Range(low, high, is_log)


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


def _draw(field: _Range | list[Any], draws: random.Random) -> Any:
    if isinstance(field, list):
        return draws.choice(field)
    return (draws.randint if isinstance(field.low, int) else draws.uniform)(field.low, field.high)


def _distribution(optuna: Any, field: _Range | list[Any]) -> Any:
    kinds = optuna.distributions
    if isinstance(field, list):
        return kinds.CategoricalDistribution(range(len(field)))
    kind = kinds.IntDistribution if isinstance(field.low, int) else kinds.FloatDistribution
    return kind(field.low, field.high, log=field.is_log)
