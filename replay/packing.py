"""Items as rows of bytes, with the frames of images kept apart and shared between items."""

from typing import Any, NamedTuple

import cramjam
import jax
import numpy as np

from ..environments.spaces import Space, map_spaces
from ..environments.spec import EnvironmentSpec
from ..runtime.errors import TroupeError
from .items import Item

_SMALLEST_SHARED_FRAME = 1024
_RECENT_FRAMES = 1024


class Packed(NamedTuple):
    rows: np.ndarray  # uint8 [N, row_bytes]: the leaves in pytree order, little-endian, with no padding
    frames: np.ndarray  # object [N, frame_count]: snappy-compressed bytes; equal frames are one object


class Image(NamedTuple):
    """An array of an item that is stored as frames."""

    name: str
    shape: tuple[int, ...]
    frames: int


def _frame_bytes(space: Space) -> int:
    """The size of the frames that this observation is stored as, or 0 to keep it in the row."""
    if not (space.is_image and space.dtype == np.uint8):
        return 0
    frame = space.size // space.shape[0] if space.channels_first else space.size
    return frame if frame >= _SMALLEST_SHARED_FRAME else 0


class Packer:
    def __init__(self, blank: Item, spec: EnvironmentSpec) -> None:
        self.blank, self.spec = blank, spec
        self._leaves = jax.tree.leaves(blank)
        self._structure: Any = jax.tree.structure(blank)
        self._names = [jax.tree_util.keystr(path)[1:] for path, _ in jax.tree.leaves_with_path(blank)]
        sizes = map_spaces(_frame_bytes, spec.observation)
        in_rows = jax.tree.map(lambda _: 0, blank)
        self._leaf_frame_sizes = jax.tree.leaves(in_rows._replace(observation=sizes, next_observation=sizes))
        layout = list(zip(self._names, self._leaves, self._leaf_frame_sizes, strict=True))
        self.row_type = np.dtype([(name, leaf.dtype, leaf.shape) for name, leaf, size in layout if not size])
        self.row_bytes = self.row_type.itemsize
        self.images = [Image(name, leaf.shape, leaf.size // size) for name, leaf, size in layout if size]
        self.frame_sizes = [size for _, leaf, size in layout if size for _ in range(leaf.size // size)]
        self.frame_count = len(self.frame_sizes)
        self.frame_bytes_per_step = sum(jax.tree.leaves(sizes))
        self.stored_bytes = self.row_bytes + 4000 * self.frame_count  # roughly, as if no frame were shared
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def pack(self, items: Item) -> Packed:
        count = items.size
        if len(self._recent) >= _RECENT_FRAMES:
            self._recent, self._older = {}, self._recent
        rows, frames, column = np.empty(count, self.row_type), np.empty((count, self.frame_count), object), 0
        leaves = self._structure.flatten_up_to(items)
        for name, blank, size, leaf in zip(self._names, self._leaves, self._leaf_frame_sizes, leaves, strict=True):
            if leaf.shape != (count, *blank.shape):
                raise TroupeError(f"an item's {name} has shape {leaf.shape[1:]}, but the table holds {blank.shape}.")
            if not size:
                rows[name] = leaf
                continue
            width = blank.size // size
            shared = [self._share(frame.tobytes()) for frame in leaf.reshape(-1, size)]
            frames[:, column : column + width] = np.array(shared, object).reshape(count, width)
            column += width
        return Packed(rows.view(np.uint8).reshape(count, self.row_bytes), frames)

    def unpack(self, packed: Packed) -> Item:
        rows = np.ascontiguousarray(packed.rows).view(self.row_type)[:, 0]
        leaves: list[Any] = []
        column, unpacked = 0, dict[bytes, memoryview]()
        for name, blank, size in zip(self._names, self._leaves, self._leaf_frame_sizes, strict=True):
            if not size:
                leaves.append(np.ascontiguousarray(rows[name]))
                continue
            width = blank.size // size
            frames = _decompress(packed.frames[:, column : column + width].ravel().tolist(), size, unpacked)
            leaves.append(frames.reshape(len(rows), *blank.shape))
            column += width
        return jax.tree.unflatten(self._structure, leaves)

    def describe(self) -> list[list[str]]:
        """The name, type and shape of each of an item's arrays, in order."""
        return [[name, f"{leaf.dtype}{list(leaf.shape)}"] for name, leaf in zip(self._names, self._leaves, strict=True)]

    def recent_frames(self) -> set[bytes]:
        """The frames that later items may still share."""
        return {*self._recent.values(), *self._older.values()}

    def _share(self, raw: bytes) -> bytes:
        if (frame := self._recent.get(raw)) is None:
            frame = self._recent[raw] = self._older.get(raw) or bytes(cramjam.snappy.compress_raw(raw))
        return frame


def distinct_frames(frames: np.ndarray, positions: dict[bytes, int]) -> np.ndarray:
    """The place of every entry of `frames` among `positions`, to which new frames are added."""
    index = np.fromiter((positions.setdefault(frame, len(positions)) for frame in frames.flat), np.uint32, frames.size)
    return index.reshape(frames.shape)


def _decompress(frames: list[bytes], size: int, unpacked: dict[bytes, memoryview]) -> np.ndarray:
    """Each distinct frame is decompressed where it is first needed, and copied from there. `unpacked` says where."""
    pixels = np.empty(len(frames) * size, np.uint8)
    into, decompress = pixels.data, cramjam.snappy.decompress_raw_into
    for start, frame in zip(range(0, len(pixels), size), frames, strict=True):
        if (earlier := unpacked.get(frame)) is not None:
            into[start : start + size] = earlier
        elif (found := cramjam.snappy.decompress_raw_len(frame)) == size:
            unpacked[frame] = place = into[start : start + size]
            decompress(frame, place)
        else:
            raise TroupeError(f"replay holds a frame of {found} bytes, but this run's frames have {size}.")
    return pixels
