"""Calls of an environment's own methods, as a callback makes them for a curriculum."""

from typing import Any, NamedTuple

from ...runtime.errors import TroupeError, suggestion
from .wrappers import layers_of, method_of

SET_PARAMS = "set_env_params"  # the one call that an environment in JAX takes


class Call(NamedTuple):
    method: str
    args: list[Any]
    kwargs: dict[str, Any]

    def make_on(self, env: Any) -> None:
        """Calls the method of the outermost wrapper that has it, or of the environment itself."""
        if (method := method_of(env, self.method)) is None:
            if self.method == SET_PARAMS:
                raise TroupeError(f"{SET_PARAMS} is for environments in JAX. For this one, use call_environments.")
            *_, core = layers_of(env)
            hint = suggestion(self.method, [name for name in dir(core) if not name.startswith("_")])
            raise TroupeError(f"{type(core).__name__} has no method '{self.method}'.{hint}")
        method(*self.args, **self.kwargs)

    def refusal(self, reason: str) -> TroupeError:
        return TroupeError(f"call_environments cannot call '{self.method}', since {reason}.")
