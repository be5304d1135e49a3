"""Draw docs/pong.png, a run's curve above frames of one rally: `python benchmarks/pong_figure.py RUN OUT`."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from console import run_main

from troupe.experiments import evaluate, plot_figure
from troupe.runtime.errors import import_extra

_FRAMES = range(600, 640, 8)  # far enough into a game to show the score


def frames_of(run: Path) -> list[np.ndarray]:
    imageio = import_extra("imageio.v3", "video", "reading the frames")
    with tempfile.TemporaryDirectory() as scratch:
        video = Path(scratch) / "game.mp4"
        evaluate(run, episodes=1, max_steps=_FRAMES.stop, video=video)
        return [imageio.imread(video, index=index) for index in _FRAMES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    figure = plot_figure([arguments.run])
    strip = figure.axes[0].inset_axes((0, -0.65, 1, 0.45))
    strip.imshow(
        np.hstack([np.pad(frame, ((0, 0), (2, 2), (0, 0)), constant_values=255) for frame in frames_of(arguments.run)])
    )
    strip.axis("off")
    figure.set_layout_engine("none")
    figure.savefig(arguments.out, bbox_inches="tight")


if __name__ == "__main__":
    run_main(main)
