"""What every command declares."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ..configs.layers import Layer


@dataclass(frozen=True, kw_only=True)
class Command:
    usage: ClassVar[str] = ""  # its positional words
    takes: ClassVar[Literal["nothing", "run", "agent"]] = "nothing"  # which config fields are flags too

    @property
    def may_use_accelerator(self) -> bool:
        """One that trains nothing stays off it, since a run may be live."""
        return self.takes != "nothing"

    def __call__(self, words: list[str], settings: Layer) -> None:
        raise NotImplementedError
