"""Calls of an environment's own methods, as for a curriculum."""

from typing import Any, NamedTuple

from ..runtime.errors import TroupeError, suggestion
from .wrappers import layers_of


class Call(NamedTuple):
    method: str
    args: list[Any]
    kwargs: dict[str, Any]

    def make_on(self, env: Any) -> None:
        """On the outermost wrapper, or the environment itself, that has the method."""
        layers = list(layers_of(env))
        for layer in layers:
            if callable(method := getattr(layer, self.method, None)):
                method(*self.args, **self.kwargs)
                return
        hint = suggestion(self.method, [name for name in dir(layers[-1]) if not name.startswith("_")])
        raise TroupeError(f"{type(layers[-1]).__name__} has no method '{self.method}'.{hint}")

    def refusal(self, where: str) -> TroupeError:
        return TroupeError(f"call_environments cannot call '{self.method}', since {where}.")
