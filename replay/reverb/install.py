"""Build the Reverb server's environment on first use.

dm-reverb needs a TensorFlow and a NumPy that today's JAX cannot share an environment with.
"""

import hashlib
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import filelock
import uv

from ...runtime.cache import cache_folder
from ...runtime.environment_variables import environment_variables
from ...runtime.errors import TroupeError
from ...runtime.processes import end_child, start_child
from .package_sources import PackageSources, package_sources

_REQUIREMENTS = Path(__file__).with_name("server-requirements.txt")
_PYTHON_VERSION = "3.11"
_TIMEOUT = 1800
_OTHER_WAYS = "Or use --replay memory, or run `troupe replay` on another machine and pass --replay HOST:PORT."


def server_python() -> Path:
    """The interpreter that can import reverb. Runs that start together share one install."""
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
    except filelock.Timeout:
        raise TroupeError(f"another process has been installing into {folder} for {_TIMEOUT} s. End it.") from None
    except OSError as error:
        raise TroupeError(f"cannot install the Reverb server: {error}. Set TROUPE_CACHE to another folder.") from None
    return python


def _install(folder: Path, python: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    is_suitable = platform.python_version().startswith(f"{_PYTHON_VERSION}.")
    sources = package_sources()
    _run_uv(
        ["venv", "--no-project", "--python", sys.executable if is_suitable else _PYTHON_VERSION, str(folder)],
        sources,
        f"the Reverb server needs Python {_PYTHON_VERSION}, and uv could not make an environment with it. "
        f"If it is missing, install it, so that python{_PYTHON_VERSION} is on PATH.",
    )
    _run_uv(
        ["pip", "install", "--python", str(python), "--no-deps", "--requirement", str(_REQUIREMENTS)],
        sources,
        f"the Reverb server's packages could not be installed from {sources.origin}, for the reason below. "
        "If the index cannot be reached, connect to the network, or name a mirror in UV_DEFAULT_INDEX.",
    )


def _run_uv(arguments: list[str], sources: PackageSources, failure: str) -> None:
    with tempfile.TemporaryDirectory() as private:  # an index's address may hold a password
        (config := Path(private, "uv.toml")).write_text(sources.config, "utf-8")
        command = [uv.find_uv_bin(), "--quiet", "--config-file", str(config), *arguments]
        with environment_variables(sources.variables):
            child = start_child(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = _wait_for(child)
    if child.returncode:
        raise TroupeError(f"{failure} {_OTHER_WAYS}\nuv said: {output.decode(errors='replace').strip()[-900:]}")


def _wait_for(child: subprocess.Popen[bytes]) -> bytes:
    started, output = time.monotonic(), b"it took too long"
    try:
        while child.returncode is None and time.monotonic() - started < _TIMEOUT:
            try:
                output, _ = child.communicate(timeout=10)
            except subprocess.TimeoutExpired:
                print(f"  still installing ({time.monotonic() - started:.0f} s)", file=sys.stderr, flush=True)
    finally:
        end_child(child)
    return output
