"""`data.json` identifies a run's dataset or demonstrations by their content, so they may move but not change."""

import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ...configs.run import RunConfig
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from .run_folder import DATA, RunFolder, read_record, write_record

DATA_FIELDS = ("dataset", "demonstrations", "expert")
_READ_WITH_MASKS = {"terminations": "masks"}  # in the record of a file in OGBench's form


def fingerprint(name: str) -> str | None:
    """Return a hash of a dataset's bytes, or None if there is no such dataset."""
    path = _path_of(name)
    path = path / "data" if (path / "data").is_dir() else path
    if path.is_file():
        return _hash_of(path)
    if not (path / "metadata.json").is_file():
        return None
    # Minari's description, with its author and id, may be edited. Its episodes may not.
    inside = sorted(each.relative_to(path) for each in path.rglob("[!.]*") if each.is_file())
    hashes = [(each.as_posix(), _hash_of(path / each)) for each in inside if each != Path("metadata.json")]
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


def fingerprints(folder: RunFolder) -> dict[str, str]:
    """Return the hashes of a run's data, by field. Runs of earlier releases have none until they resume."""
    return {field: record["sha256"] for field, record in _read(folder).items()}


def record_data(folder: RunFolder, run: RunConfig) -> None:
    records = {
        field: {"sha256": found, "place": os.path.relpath(_path_of(name).resolve(), folder.path.resolve())}
        | (_READ_WITH_MASKS if _masks_overrule_terminals(name) else {})
        for field in DATA_FIELDS
        if (name := getattr(run, field)) and (found := fingerprint(name))
    }
    if records and records != _read(folder):
        write_record(folder.handle / DATA, records)


def with_data_found(folder: RunFolder, run: RunConfig) -> RunConfig:
    """Return `run` with the present place of its data: where the user says, where it was, or moved with the folder."""
    records, stored = _read(folder), folder.read_config().values
    for field in DATA_FIELDS:
        old, new = plain(stored.get(field)), getattr(run, field)
        if bool(old) != bool(new):
            raise TroupeError(f"{field} cannot change when a run resumes. Start a new run for that.")
        if old:
            found: dict[str, Any] = {field: _find(folder, field, str(old), new, records.get(field))}
            run = dataclasses.replace(run, **found)
            _check_masks_were_read(folder, run, field, records.get(field, {}))
    return run


def _check_masks_were_read(folder: RunFolder, run: RunConfig, field: str, record: dict[str, str]) -> None:
    """Up to release 0.2.0, a run took OGBench's `terminals` for terminations. Only BC learns no values from those."""
    name = getattr(run, field)
    if run.agent != "bc" and not _READ_WITH_MASKS.items() <= record.items() and _masks_overrule_terminals(name):
        raise TroupeError(
            f"this run has read {name} without its masks, so its replay and its values have the wrong terminations. "
            f"Start a new run, with --init-from {folder.path} to keep what was learned."
        )


def _masks_overrule_terminals(name: str) -> bool:
    from ...replay.datasets.npz_arrays import open_arrays  # these bring NumPy, which `--help` does without
    from ...replay.datasets.npz_ends import masks_overrule_terminals

    if not (path := _path_of(name)).is_file():
        return False
    with open_arrays(path) as arrays:
        return masks_overrule_terminals(arrays)


def _find(folder: RunFolder, field: str, old: str, new: str, record: dict[str, str] | None) -> str:
    wanted = record["sha256"] if record else fingerprint(old)
    names = [new]
    if record and new == old:
        names.append(os.path.normpath(folder.path.resolve() / record["place"]))
    present = {name: found for name in names if (found := fingerprint(name))}
    for name, found in present.items():
        if wanted in (found, None):  # None: an earlier release kept no hash, and the file has left its place
            return name
    if present:
        raise TroupeError(
            f"{next(iter(present))} is not the {field} that this run has learned from: its content differs. "
            f"Name the original with --{field}, or start a new run, with --init-from to keep what was learned."
        )
    raise TroupeError(f"{new} does not exist. If this run's {field} has moved, name the new place with --{field}.")


def _read(folder: RunFolder) -> dict[str, dict[str, str]]:
    def parse(stored: dict[str, Any]) -> dict[str, dict[str, str]]:
        records = {field: stored[field] for field in DATA_FIELDS if field in stored}
        return {field: {key: str(each[key]) for key in ("sha256", "place", *each)} for field, each in records.items()}

    return read_record(folder.path / DATA, parse, "If the run's data has not changed, delete this file.") or {}


def _path_of(name: str) -> Path:
    from ...replay.datasets.loading import is_npz  # these bring JAX, which `--help` does without
    from ...replay.datasets.minari_format import minari_folder

    return Path(name) if is_npz(name) else minari_folder(name)


def _hash_of(path: Path) -> str:
    status = path.stat()
    return _read_hash(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=4096)  # a resume asks several times, and a sweep for every seed
def _read_hash(path: Path, *unchanged: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
