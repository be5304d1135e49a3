"""Where the server's packages come from.

The user's settings for uv say two things: where packages are, and which versions the user's own project may have.
The server needs the first and must not get the second, so uv is given a config file that holds the first alone.
"""

import configparser
import json
import os
import sys
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime.errors import TroupeError

_INDEX_KEYS = ("index", "index-url", "no-index")
_KEPT_KEYS = (
    *_INDEX_KEYS,
    *("extra-index-url", "find-links", "index-strategy", "keyring-provider", "allow-insecure-host", "offline"),
    *("native-tls", "system-certs", "http-proxy", "https-proxy", "no-proxy", "cache-dir", "no-cache", "link-mode"),
    *("python-downloads", "python-install-mirror", "python-preference"),
)
_INDEX_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
_VERSION_VARIABLES = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_BUILD_CONSTRAINT")


class PackageSources(NamedTuple):
    config: str  # the text of a uv.toml
    variables: dict[str, str | None]  # None unsets
    origin: str  # in words


def package_sources() -> PackageSources:
    """uv's own indexes if it has any, or else the mirror that pip is told to use."""
    variables: dict[str, str | None] = dict.fromkeys((*_VERSION_VARIABLES, "UV_CONFIG_FILE", "UV_NO_CONFIG"))
    settings: dict[str, Any] = {}
    origins = []
    for file in _uv_files():
        found = _uv_settings(file)
        origins += [str(file)] if found.keys() & _INDEX_KEYS else []
        for key, value in found.items():  # as in uv: lists are joined, and otherwise the first file wins
            settings[key] = settings.get(key, []) + value if isinstance(value, list) else settings.get(key, value)
    origins += [name for name in _INDEX_VARIABLES if os.environ.get(name)]
    if not origins and (mirror := _mirror_of(pip := _pip_settings())):
        settings, origins = mirror | settings, ["pip's settings"]
        variables |= {"SSL_CERT_FILE": pip["cert"]} if "cert" in pip and "SSL_CERT_FILE" not in os.environ else {}
    config = "".join(f"{key} = {_as_toml(value)}\n" for key, value in settings.items())
    return PackageSources(config, variables, f"the index named in {' and '.join(origins)}" if origins else "PyPI")


def _config_folders() -> tuple[Path, list[Path]]:
    """The user's folder, and the system's."""
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return own, [*map(Path, (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"))]


def _uv_files() -> list[Path]:
    """Those that uv would read here, the one that counts most first."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [Path(chosen).absolute()]
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        return []
    above = [folder / name for folder in (Path.cwd(), *Path.cwd().parents) for name in ("uv.toml", "pyproject.toml")]
    own, system = _config_folders()
    levels = (above, [own / "uv/uv.toml"], [folder / "uv/uv.toml" for folder in (*system, Path("/etc"))])
    firsts = (next((file for file in files if os.path.isfile(file) and _uv_table(file)), None) for files in levels)
    return [file for file in firsts if file]


def _uv_table(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise TroupeError(f"{file} may name a package index for the Reverb server, but is not TOML: {error}.") from None
    return table.get("tool", {}).get("uv", {}) if file.name == "pyproject.toml" else table


def _uv_settings(file: Path) -> dict[str, Any]:
    def anchored(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: anchored(name, part) for name, part in value.items()}
        if isinstance(value, list):
            return [anchored(key, part) for part in value]
        is_path = key in ("url", "index-url", "extra-index-url", "find-links") and "://" not in value
        return str(file.parent / value) if is_path else value

    table = _uv_table(file)
    return {key: anchored(key, value) for key, value in (table | table.get("pip", {})).items() if key in _KEPT_KEYS}


def _pip_settings() -> dict[str, str]:
    """From pip's files and variables, since an environment that uv made has no pip to ask."""
    own, system = _config_folders()
    files = [*(folder / "pip/pip.conf" for folder in system), Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf"]
    files += [own / "pip/pip.conf", Path(sys.prefix, "pip.conf")]
    if chosen := os.environ.get("PIP_CONFIG_FILE"):
        files = [] if chosen == os.devnull else [*files, Path(chosen)]
    parser = configparser.RawConfigParser()
    try:
        parser.read(files, "utf-8-sig")
    except (configparser.Error, ValueError) as error:
        raise TroupeError(f"pip's settings may name a package index, but cannot be read: {error}") from None
    pairs = [pair for section in ("global", "install") if parser.has_section(section) for pair in parser.items(section)]
    pairs += [(name.removeprefix("PIP_"), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}


def _mirror_of(pip: dict[str, str]) -> dict[str, Any]:
    """pip's settings in uv's words, if they replace PyPI."""
    lists = {"extra-index-url": "extra-index-url", "find-links": "find-links", "trusted-host": "allow-insecure-host"}
    mirror: dict[str, Any] = {name: pip[key].split() for key, name in lists.items() if key in pip}
    if pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        return {"no-index": True, "find-links": mirror.get("find-links", [])}
    # As pip does, look in every index for the pinned version.
    return (
        mirror | {"index-url": pip["index-url"], "index-strategy": "unsafe-first-match"} if "index-url" in pip else {}
    )


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
