"""Defines what every command declares."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ..configs.layers import Layer


@dataclass(frozen=True, kw_only=True)
class Command:
    """A command's fields are its own flags. Calling it with its positional words and a run's settings runs it."""

    usage: ClassVar[str] = ""  # its positional words
    takes: ClassVar[Literal["nothing", "run", "agent"]] = "nothing"  # whose settings are flags too

    @property
    def may_use_accelerator(self) -> bool:
        """A command that trains nothing stays off the accelerator, since a run may be using it."""
        return self.takes != "nothing"

    def __call__(self, words: list[str], settings: Layer) -> None:
        raise NotImplementedError
