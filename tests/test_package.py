"""The project as it is installed, and the shape of its source."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import uv
from kit import ROOT, flags, small, summary_of

FOLDERS = ["runtime", "configs", "environments", "networks", "replay", "learners", "actors", "agents"]
FOLDERS += ["cluster", "experiments", "cli"]


def test_the_wheel_is_whole_and_trains_from_a_folder_with_its_own_agents_and_configs(tmp_path):
    Path("source").mkdir()
    for name in [*FOLDERS, "pyproject.toml", "README.md"]:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, Path("source", name))
    subprocess.run(
        [uv.find_uv_bin(), "build", "-q", "--wheel", "--python", sys.executable, "-o", "dist", "source"], check=True
    )
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    shipped = [path for package in FOLDERS for path in (ROOT / package).rglob("*.*") if "__pycache__" not in path.parts]
    assert {path.relative_to(ROOT) for path in shipped} == {
        path.relative_to("site/troupe") for path in Path("site/troupe").rglob("*.*")
    }

    for name in ("agents", "configs"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("")
    Path("agents/mine.py").write_text(
        "def loss(step, config, networks, original):\n    return original(step, config, networks).value\n"
    )
    # Without `site`, the editable install is out of sight, so only the wheel can supply Troupe.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib"), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-S", "-m", "troupe.cli.main"]
    words = ["train", "dqn", *flags(small("dqn", steps=1600, loss="agents.mine:loss", replay="reverb", out="run"))]
    subprocess.run([*command, *words], check=True, env=os.environ | {"PYTHONPATH": path}, timeout=400)
    assert summary_of("run")["eval_return"] == 8
    shutil.rmtree("agents")
    printed = subprocess.check_output(
        [*command, "eval", "run"], env=os.environ | {"PYTHONPATH": path}, text=True, timeout=400
    )
    assert printed.startswith("return 8.0")
