"""Writes files whole or not at all, tells which format a name promises, and finds Troupe's cache folder."""

import os
from pathlib import Path

from .errors import TroupeError

PathLike = str | os.PathLike[str]

_MODELS = "ckpt coreml engine gguf jax joblib keras mlir mlmodel mlpackage msgpack onnx ort pb pbtxt pt pt2 pte pth "
_MODELS += "safetensors savedmodel tf tfjs tflite torchscript trt ts wasm"
_DATA = "arrow csv db feather h5 hdf hdf5 json jsonl mat npy npz parquet pickle pkl sqlite tfrecord tfrecords toml tsv "
_DATA += "xls xlsx xml yaml yml"
_OTHERS = "7z bz2 gif gz html jpeg jpg js md mp4 pdf png py so svg tar tgz txt xz zip zst"
_ENDINGS = {f".{ending}" for ending in f"{_MODELS} {_DATA} {_OTHERS}".split()}


def format_in_name(path: Path) -> str | None:
    """Returns the name's ending if it is that of a well-known format. `policy.v2` and `policy.bin` promise nothing."""
    return path.suffix.lower() if path.suffix.lower() in _ENDINGS else None


def write_atomically(path: Path, data: str | bytes, make_folder: bool = False) -> None:
    if make_folder:
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        raise TroupeError(f"{path} is a folder. Name a file.")
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cache_folder() -> Path:
    """Returns where Troupe keeps what it can rebuild: the Reverb server's environment and compiled programs."""
    if chosen := os.environ.get("TROUPE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "troupe"
