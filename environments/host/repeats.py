"""With `action_repeat`, one step of the agent is several of the environment, and gives the sum of their rewards."""

from ...runtime.errors import TroupeError
from ..specs.reading import IGNORE_MASKS, Reading
from ..specs.spec import EnvironmentSpec

REPEAT = "action_repeat"


def check_repeatable(spec: EnvironmentSpec, reading: Reading, name: str) -> None:
    """Refuses a run that needs the steps which a repeat would hide."""
    if spec.game:
        raise TroupeError(f"{REPEAT} is for one agent that does not plan, and {name} is a game.")
    if spec.has_mask:
        raise TroupeError(f"{name} masks its actions, so {REPEAT} could repeat one that is forbidden. {IGNORE_MASKS}")
    if reading.info or reading.needs_last_observations:
        feature = "--info" if reading.info else "--hindsight"
        raise TroupeError(f"{feature} needs every step, and {REPEAT} shows only the last of several. Leave one out.")
