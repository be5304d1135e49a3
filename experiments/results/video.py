"""Film an evaluation."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...runtime.environment_variables import environment_variables
from ...runtime.errors import TroupeError
from ...runtime.extras import import_extra

_OPTIONS: dict[str, dict[str, Any]] = {
    ".mp4": {"fps": 30, "macro_block_size": 2, "ffmpeg_log_level": "error"},
    ".gif": {"duration": 33, "loop": 0},
}


@contextlib.contextmanager
def video_writer(path: str | os.PathLike[str]) -> Iterator[Callable[..., None]]:
    """Yield a function that adds a frame of the environment passed to it. The file appears at the end."""
    path = Path(path).absolute()
    if path.suffix.lower() not in _OPTIONS:
        raise TroupeError(f"a video's name must end in {' or '.join(_OPTIONS)}, and {path.name} does not.")
    imageio = import_extra("imageio.v2", "video", "--video")
    import_extra("imageio_ffmpeg", "video", "--video")
    # pygame reads these when it first draws.
    no_devices = {name: os.environ.get(name, "dummy") for name in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER")}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")

    def film(environment: Any, *_: Any) -> None:
        try:
            frame = environment.pool.render()
        except Exception as error:
            raise TroupeError(
                f"{environment.name} could not draw itself ({error}). "
                "MuJoCo without a screen needs MUJOCO_GL=egl or osmesa."
            ) from error
        if frame is None:
            raise TroupeError(f"{environment.name} draws no frames. For a video it must take render_mode='rgb_array'.")
        writer.append_data(frame)

    try:
        with environment_variables(no_devices), imageio.get_writer(partial, **_OPTIONS[path.suffix.lower()]) as writer:
            yield film
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
