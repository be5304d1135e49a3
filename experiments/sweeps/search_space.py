"""What a sweep searches over: for each config field, a range or a list of choices."""

from collections.abc import Mapping
from typing import Any

from ...configs.layers import Layer
from ...configs.settings import Setting
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from ...runtime.extras import import_extra


class SearchSpace:
    def __init__(self, search: Mapping[str, Any], known: Mapping[str, Setting], agent: str) -> None:
        self._optuna = import_extra("optuna", "sweep", "--search")
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._choices: dict[str, list[Any]] = {}
        self._distributions: dict[str, Any] = {}
        for written, values in search.items():
            name = written.replace("-", "_")
            if name in ("seed", "agent"):
                raise TroupeError(f"a sweep does not search over {name}.")

            def convert(value: Any, name: str = name) -> Any:
                return plain(Layer({name: value}, "search").convert(known, agent)[name])

            if isinstance(values, str) and ".." in values:
                self._distributions[name] = self._range(name, values, convert)
            else:
                options = values if isinstance(values, list | tuple) else str(values).split(",")
                if not options:
                    raise TroupeError(f"search: {name} has no choices.")
                self._choices[name] = [convert(option) for option in options]
                self._distributions[name] = self._optuna.distributions.CategoricalDistribution(range(len(options)))

    def suggest(self, trials: list[dict[str, Any]], seed: int) -> dict[str, Any]:
        """The next values to try, given the `values` and `score` of those tried."""
        optuna = self._optuna
        sampler = optuna.samplers.TPESampler(seed=(seed * 10_007 + len(trials)) % 2**32)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        scores = [trial["score"] for trial in trials if trial["score"] is not None]
        for trial in trials if scores else []:
            point = {
                name: self._choices[name].index(value) if name in self._choices else value
                for name, value in trial["values"].items()
            }
            score = min(scores) - 1 if trial["score"] is None else trial["score"]  # steers away from failures
            study.add_trial(optuna.trial.create_trial(params=point, distributions=self._distributions, value=score))
        point = study.ask(self._distributions).params
        return {name: self._choices[name][value] if name in self._choices else value for name, value in point.items()}

    def _range(self, name: str, text: str, convert: Any) -> Any:
        is_log = text.startswith("log:")
        low, high = map(convert, text.removeprefix("log:").split("..", 1))
        if not all(type(bound) in (int, float) for bound in (low, high)) or low > high or (is_log and low <= 0):
            raise TroupeError(f"search: {name}={text} must run from a lower number to a higher, above 0 with log:.")
        kind = "IntDistribution" if isinstance(low, int) else "FloatDistribution"
        return getattr(self._optuna.distributions, kind)(low, high, log=is_log)
