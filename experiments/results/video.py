"""Films an evaluation."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...configs.run import RunConfig
from ...environments.host.batched import BatchedEnvironment
from ...environments.host.pools import LocalPool, Pool
from ...environments.host.vector_pool import VectorPool
from ...environments.host.wrappers import layers_of
from ...environments.opening import action_repeat_of
from ...environments.pure.pool import PurePool
from ...runtime.errors import TroupeError, import_extra
from ...runtime.processes import environment_variables

_ENDINGS = (".mp4", ".gif")
_USUAL_FPS = 30.0
_SHORTEST_GIF_FRAME = 20  # milliseconds; viewers slow down a GIF whose frames are shorter


@contextlib.contextmanager
def video_writer(path: str | os.PathLike[str], run: RunConfig) -> Iterator[Callable[..., None]]:
    """Yield a function that adds a frame of the environment passed to it. The file appears at the end."""
    path = Path(path).absolute()
    if path.suffix.lower() not in _ENDINGS:
        raise TroupeError(f"a video's name must end in {' or '.join(_ENDINGS)}, and {path.name} does not.")
    imageio = import_extra("imageio.v2", "video", "--video")
    import_extra("imageio_ffmpeg", "video", "--video")
    # pygame reads these when it first draws.
    no_devices = {name: os.environ.get(name, "dummy") for name in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER")}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    closing, writer = contextlib.ExitStack(), None

    def film(environment: BatchedEnvironment, *_: Any) -> None:
        nonlocal writer
        try:
            frame = environment.pool.render()
        except Exception as error:
            raise TroupeError(
                f"{environment.name} could not draw itself ({error}). "
                "MuJoCo without a screen needs MUJOCO_GL=egl or osmesa."
            ) from error
        if frame is None:
            raise TroupeError(f"{environment.name} draws no frames. For a video it must take render_mode='rgb_array'.")
        if writer is None:
            fps = _render_fps(environment.pool) / action_repeat_of(run, environment.spec)
            writer = closing.enter_context(imageio.get_writer(partial, **_options(path, fps)))
        writer.append_data(frame)

    try:
        with environment_variables(no_devices), closing:
            yield film
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _options(path: Path, fps: float) -> dict[str, Any]:
    if path.suffix.lower() == ".gif":
        return {"duration": max(round(1000 / fps, -1), _SHORTEST_GIF_FRAME), "loop": 0}
    return {"fps": fps, "macro_block_size": 2, "ffmpeg_log_level": "error"}


def _render_fps(pool: Pool) -> float:
    """Returns the environment's steps per second, from gymnasium's metadata or dm_control's time step."""
    env = pool.env if isinstance(pool, VectorPool | PurePool) else None
    for layer in layers_of(pool.environments[0].instance if isinstance(pool, LocalPool) else env):
        if fps := (getattr(layer, "metadata", None) or {}).get("render_fps"):
            return float(fps)
        if hasattr(layer, "control_timestep"):
            return 1 / float(layer.control_timestep())
    return _USUAL_FPS
