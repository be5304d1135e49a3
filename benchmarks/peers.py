"""What the benchmarks against other frameworks share: their environment, their settings, and the arguments."""

import argparse
import json
import statistics
import subprocess
import sys
import venv
from pathlib import Path
from typing import Any

from processes import Figures, json_in, run_process

from troupe.configs.layers import file_layers, settle
from troupe.configs.settings import values_of
from troupe.configs.yaml_text import read_mapping
from troupe.runtime.files import cache_folder

HERE = Path(__file__).parent
PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX"}
SAME_WORK = ("env_steps", "learner_steps", "parameters")


def peers_python(folder: Path) -> Path:
    python, requirements = folder / "bin" / "python", "peer-requirements.txt"
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "-qq", "-r", HERE / requirements], check=True, timeout=3600)
    return python


def rejax_variables(folder: Path) -> dict[str, str]:
    """Rejax needs an older gymnax, so the two have a folder of their own."""
    if not (folder / "rejax").exists():
        command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
        subprocess.run([*command, "--target", folder, "-r", HERE / "rejax-requirements.txt"], check=True, timeout=600)
    return {"PYTHONPATH": str(folder.absolute())}


def settings_in(workload: Path) -> dict[str, Any]:
    run, config = settle(read_mapping(workload)["agent"], file_layers(workload))
    return values_of(run, config)


def run_script(
    python: Path | str, script: str, *arguments: Any, workload: Path, seed: int, **variables: str
) -> Figures:
    settings = settings_in(workload) | {"seed": seed}
    text, figures = run_process(python, HERE / script, *arguments, json.dumps(settings), variables=variables)
    return figures | json_in(text)


def median(runs: list[Figures], key: str) -> float:
    return statistics.median(figures[key] for figures in runs)


def argument_parser(description: str | None, workloads: list[str], peers: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", default=workloads, help=", ".join(workloads))
    parser.add_argument("--peers", type=Path, default=cache_folder() / peers, help="where the peers are installed")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments, known = parser.parse_args(), parser.get_default("workloads")
    if unknown := sorted(set(arguments.workloads) - set(known)):
        parser.error(f"there is no workload '{unknown[0]}'. There are {', '.join(known)}.")
    if getattr(arguments, "repeats", 1) < 1:
        parser.error("--repeats must be at least 1.")
    return arguments
