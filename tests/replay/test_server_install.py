"""The server's install under a user's own settings. Every index here is a folder that the test makes."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from troupe.replay.reverb import install

NEWER = '["pebble>=2"]'


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """An index with two versions of one package, of which the server is to have the older."""
    folder = tmp_path / "mirror" / "pebble"
    folder.mkdir(parents=True)
    for version in (1, 2):
        with zipfile.ZipFile(folder / f"pebble-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("pebble.py", f"print({version})")
            wheel.writestr(
                f"pebble-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: pebble\nVersion: {version}\n"
            )
            wheel.writestr(
                f"pebble-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"pebble-{version}.dist-info/RECORD", "")
    (folder / "index.html").write_text("".join(f'<a href="{file.name}">{file.name}</a>' for file in folder.iterdir()))
    Path("requirements.txt").write_text("pebble==1\n")
    monkeypatch.setattr(install, "_REQUIREMENTS", tmp_path / "requirements.txt")
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_")) and name != "UV_PYTHON_INSTALL_DIR"]:
        monkeypatch.delenv(name)
    for name in ("TROUPE_CACHE", "UV_CACHE_DIR", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("UV_OFFLINE", "1")
    return folder.parent.as_uri()


def installed_version():
    before = dict(os.environ)
    python = install.server_python()
    assert os.environ == before
    return int(subprocess.check_output([python, "-I", "-c", "import pebble"]))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (
            "pyproject.toml",
            f'[tool.uv]\nconstraint-dependencies = {NEWER}\n[[tool.uv.index]]\nurl = "URL"\ndefault = true',
        ),
        ("uv.toml", f'override-dependencies = {NEWER}\nindex-url = "./mirror"'),
        ("XDG_CONFIG_HOME/uv/uv.toml", f'constraint-dependencies = {NEWER}\n[pip]\nindex-url = "URL"\ntarget = "x"'),
        ("uv.toml", 'no-index = true\nfind-links = ["URL/pebble"]\n[pip]\nprefix = "x"'),
    ],
)
def test_the_users_index_is_used_and_their_version_rules_are_not(file, text, mirror):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text.replace("URL", mirror))
    assert installed_version() == 1
    assert not list(Path().rglob("x"))


def test_the_same_holds_for_variables_and_under_any_cache_path(mirror, monkeypatch):
    Path("newer.txt").write_text("pebble>=2")
    monkeypatch.setenv("UV_OVERRIDE", "newer.txt")
    monkeypatch.setenv("UV_CONSTRAINT", "newer.txt")
    monkeypatch.setenv("TROUPE_CACHE", "p[lr=3] *{a,b}\\'q\" $x")
    monkeypatch.setenv("UV_DEFAULT_INDEX", mirror)
    assert installed_version() == 1


def test_a_user_with_only_pips_settings_is_told_the_step(mirror, monkeypatch, refused):
    monkeypatch.setenv("PIP_INDEX_URL", mirror)
    with refused("does not read pip's settings", "set UV_DEFAULT_INDEX", "pebble"):
        install.server_python()
    monkeypatch.setenv("UV_DEFAULT_INDEX", mirror)
    assert installed_version() == 1
