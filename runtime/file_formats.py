"""What a file's name says that it holds."""

from pathlib import Path

_MODELS = "ckpt coreml engine gguf jax joblib keras mlir mlmodel mlpackage msgpack onnx ort pb pbtxt pt pt2 pte pth "
_MODELS += "safetensors savedmodel tf tfjs tflite torchscript trt ts wasm"
_DATA = "arrow csv db feather h5 hdf hdf5 json jsonl mat npy npz parquet pickle pkl sqlite tfrecord tfrecords toml tsv "
_DATA += "xls xlsx xml yaml yml"
_OTHERS = "7z bz2 gif gz html jpeg jpg js md mp4 pdf png py so svg tar tgz txt xz zip zst"
_ENDINGS = {f".{ending}" for ending in f"{_MODELS} {_DATA} {_OTHERS}".split()}


def format_in_name(path: Path) -> str | None:
    """The name's ending, if it is that of a well-known format. `policy.v2` and `policy.bin` promise nothing."""
    return path.suffix.lower() if path.suffix.lower() in _ENDINGS else None
