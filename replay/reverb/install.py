"""Builds the Reverb server's environment with uv on first use.

dm-reverb needs versions of TensorFlow and NumPy that cannot share an environment with today's JAX.
"""

import hashlib
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import uv

from ...runtime.errors import TroupeError
from ...runtime.files import cache_folder
from ...runtime.processes import end_child, environment_variables, start_child

_REQUIREMENTS = Path(__file__).with_name("server-requirements.txt")
_PYTHON_VERSION = "3.11"
_TIMEOUT = 1800
_OTHER_WAYS = "Or use --replay memory, or run `troupe replay` on another machine and pass --replay HOST:PORT."


def server_python() -> Path:
    """Returns the interpreter that can import reverb. Runs that start together share one install."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise TroupeError(
            f"the Reverb server is built only for Linux on x86-64, and this is {sys.platform} on "
            f"{platform.machine()}. Use such a machine or container. {_OTHER_WAYS}"
        )
    folder = cache_folder() / f"reverb-{hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:12]}"
    python, finished = folder / "bin" / "python", folder / "installed"
    if finished.exists() and python.exists():
        return python
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        print(f"Installing the Reverb server into {folder} (first use only)", file=sys.stderr, flush=True)
        with filelock.FileLock(folder.with_suffix(".lock"), timeout=_TIMEOUT):
            if not (finished.exists() and python.exists()):
                _install(folder, python)
                finished.touch()
    except (filelock.Timeout, subprocess.TimeoutExpired):
        raise TroupeError(f"an install into {folder} has not finished in {_TIMEOUT} s. {_OTHER_WAYS}") from None
    except OSError as error:
        raise TroupeError(f"cannot install the Reverb server: {error}. Set TROUPE_CACHE to another folder.") from None
    return python


def _install(folder: Path, python: Path) -> None:
    base = sys.executable if platform.python_version().startswith(f"{_PYTHON_VERSION}.") else _PYTHON_VERSION
    shutil.rmtree(folder, ignore_errors=True)
    _run_uv(
        ["venv", "--no-project", "--python", base, folder],
        f"the Reverb server needs Python {_PYTHON_VERSION}, and uv could not make an environment with it. "
        f"If it is missing, install it, so that python{_PYTHON_VERSION} is on PATH.",
    )
    # `pip sync` uses the user's indexes, but not their project's constraints and overrides. It also removes other
    # packages, so --target must overrule any target or prefix in the user's settings.
    packages = folder / "lib" / f"python{_PYTHON_VERSION}" / "site-packages"
    _run_uv(
        ["pip", "sync", "--python", python, "--target", packages, _REQUIREMENTS],
        "uv could not install the Reverb server's packages. If the index cannot be reached, connect to the network. "
        "uv does not read pip's settings, so if pip uses a mirror here, set UV_DEFAULT_INDEX to the mirror's URL.",
    )


def _run_uv(arguments: list[str | Path], failure: str) -> None:
    with environment_variables({"UV_CONSTRAINT": None}):
        child = start_child([uv.find_uv_bin(), "--quiet", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        output = child.communicate(timeout=_TIMEOUT)[0]
    finally:
        end_child(child)
    if child.returncode:
        raise TroupeError(f"{failure} {_OTHER_WAYS}\nuv said: {output.decode(errors='replace').strip()[-900:]}")
