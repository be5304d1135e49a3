"""Items as rows of bytes, with the frames of images kept apart and shared between items."""

from typing import Any, NamedTuple

import cramjam
import jax
import numpy as np

from ..environments.specs.spaces import Space, map_spaces
from ..environments.specs.spec import EnvironmentSpec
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
    frame_size: int
    columns: slice  # of `Packed.frames`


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
        self.images: list[Image] = []
        self.frame_sizes: list[int] = []
        for name, leaf, size in layout:
            if size:
                start = len(self.frame_sizes)
                self.frame_sizes += [size] * (leaf.size // size)
                self.images.append(Image(name, leaf.shape, size, slice(start, len(self.frame_sizes))))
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
        leaves = self._checked_leaves(items)
        for name, blank, size, leaf in zip(self._names, self._leaves, self._leaf_frame_sizes, leaves, strict=True):
            if not size:
                rows[name] = leaf
                continue
            width = blank.size // size
            shared = [self._share(frame.tobytes()) for frame in leaf.reshape(-1, size)]
            frames[:, column : column + width] = np.array(shared, object).reshape(count, width)
            column += width
        return Packed(rows.view(np.uint8).reshape(count, self.row_bytes), frames)

    def typed(self, items: Item) -> Item:
        """What packing and unpacking would give, with no copy of an array that has its type already."""
        pairs = zip(self._checked_leaves(items), self._leaves, strict=True)
        return jax.tree.unflatten(self._structure, [np.asarray(leaf, blank.dtype) for leaf, blank in pairs])

    def unpack(self, packed: Packed) -> Item:
        rows = np.ascontiguousarray(packed.rows).view(self.row_type)[:, 0]
        arrays = {name: np.ascontiguousarray(rows[name]) for name in self.row_type.names or ()}
        for size in set(self.frame_sizes):
            arrays |= self._unpack_images([image for image in self.images if image.frame_size == size], packed.frames)
        return jax.tree.unflatten(self._structure, [arrays[name] for name in self._names])

    def describe(self) -> list[list[str]]:
        """The name, type and shape of each of an item's arrays, in order."""
        return [[name, f"{leaf.dtype}{list(leaf.shape)}"] for name, leaf in zip(self._names, self._leaves, strict=True)]

    def recent_frames(self) -> set[bytes]:
        """The frames that later items may still share."""
        return {*self._recent.values(), *self._older.values()}

    def _checked_leaves(self, items: Item) -> list[Any]:
        leaves = self._structure.flatten_up_to(items)
        for name, blank, leaf in zip(self._names, self._leaves, leaves, strict=True):
            if leaf.shape != (items.size, *blank.shape):
                raise TroupeError(f"an item's {name} has shape {leaf.shape[1:]}, but the table holds {blank.shape}.")
        return leaves

    def _unpack_images(self, images: list[Image], frames: np.ndarray) -> dict[str, np.ndarray]:
        """Those of one frame size, in one block of memory, which the allocator then keeps for the next batch."""
        parts = [frames[:, image.columns].ravel() for image in images]
        pixels = _decompress(np.concatenate(parts).tolist(), images[0].frame_size)
        by_image = np.split(pixels, np.cumsum([len(part) for part in parts[:-1]]))
        return {image.name: own.reshape(len(frames), *image.shape) for image, own in zip(images, by_image, strict=True)}

    def _share(self, raw: bytes) -> bytes:
        if (frame := self._recent.get(raw)) is None:
            frame = self._recent[raw] = self._older.get(raw) or bytes(cramjam.snappy.compress_raw(raw))
        return frame


def distinct_frames(frames: np.ndarray, positions: dict[bytes, int]) -> np.ndarray:
    """The place of every entry of `frames` among `positions`, to which new frames are added."""
    index = np.fromiter((positions.setdefault(frame, len(positions)) for frame in frames.flat), np.uint32, frames.size)
    return index.reshape(frames.shape)


def snappy_header(size: int) -> bytes:
    """How a block that holds `size` bytes starts."""
    header = bytearray()
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def _decompress(frames: list[bytes], size: int) -> np.ndarray:
    """Snappy blocks, joined without their headers, are one block. So other threads run while it is decompressed."""
    places: dict[bytes, int] = {}
    index = [places.setdefault(frame, len(places)) for frame in frames]
    header = snappy_header(size)
    bodies = [frame[len(header) :] for frame in places if frame.startswith(header)]
    if len(bodies) < len(places):
        found = next(cramjam.snappy.decompress_raw_len(frame) for frame in places if not frame.startswith(header))
        raise TroupeError(f"replay holds a frame of {found} bytes, but this run's frames have {size}.")
    pixels = np.empty((len(bodies), size), np.uint8)
    cramjam.snappy.decompress_raw_into(b"".join([snappy_header(pixels.size), *bodies]), pixels.ravel().data)
    return pixels.take(index, axis=0)
