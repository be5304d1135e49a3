"""Checks items and packs them into rows of bytes. The frames of images are kept apart, and items share them."""

from typing import Any, NamedTuple

import cramjam
import jax
import numpy as np

from ..environments.specs.spaces import Space, finite_as_float32, flatten, map_spaces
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


class Packer:
    """Packs and unpacks items that have the form of `blank`, which is one item of zeros without a batch axis."""

    def __init__(self, blank: Item, spec: EnvironmentSpec) -> None:
        self.blank, self.spec = blank, spec
        self._structure: Any = jax.tree.structure(blank)
        self._blanks = {jax.tree_util.keystr(path)[1:]: leaf for path, leaf in jax.tree.leaves_with_path(blank)}
        sizes = map_spaces(_frame_bytes, spec.observation)
        leaf_sizes = jax.tree.map(lambda _: 0, blank)._replace(observation=sizes, next_observation=sizes)
        self.images: list[Image] = []
        self.frame_sizes: list[int] = []
        fields = []
        for (name, leaf), size in zip(self._blanks.items(), jax.tree.leaves(leaf_sizes), strict=True):
            if size:
                start = len(self.frame_sizes)
                self.frame_sizes += [size] * (leaf.size // size)
                self.images.append(Image(name, leaf.shape, size, slice(start, len(self.frame_sizes))))
            else:
                fields.append((name, leaf.dtype, leaf.shape))
        self.row_type = np.dtype(fields)
        self.row_bytes, self.frame_count = self.row_type.itemsize, len(self.frame_sizes)
        self.item_bytes = self.row_bytes + sum(self.frame_sizes)  # unpacked
        self.stored_bytes = self.row_bytes + 4000 * self.frame_count  # roughly, if no frame is shared
        self.frame_bytes_per_step = sum(jax.tree.leaves(sizes))
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def pack(self, items: Item) -> Packed:
        arrays, count = self._arrays_of(items), items.size
        if len(self._recent) >= _RECENT_FRAMES:
            self._recent, self._older = {}, self._recent
        rows, frames = np.empty(count, self.row_type), np.empty((count, self.frame_count), object)
        for name, _, size, columns in self.images:
            shared = [self._share(frame.tobytes()) for frame in arrays.pop(name).reshape(-1, size)]
            frames[:, columns] = np.array(shared, object).reshape(frames[:, columns].shape)
        for name, array in arrays.items():
            rows[name] = array
        return Packed(rows.view(np.uint8).reshape(count, self.row_bytes), frames)

    def unpack(self, packed: Packed) -> Item:
        rows = np.ascontiguousarray(packed.rows).view(self.row_type)[:, 0]
        arrays = {name: np.ascontiguousarray(rows[name]) for name in self.row_type.names or ()}
        for size in set(self.frame_sizes):
            # Frames of one size go into one block of memory, which the allocator then keeps for the next batch.
            images = [image for image in self.images if image.frame_size == size]
            parts = [packed.frames[:, image.columns].ravel() for image in images]
            pixels = _decompress(np.concatenate(parts).tolist(), size)
            for image, own in zip(images, np.split(pixels, np.cumsum(list(map(len, parts)))[:-1]), strict=True):
                arrays[image.name] = own.reshape(len(rows), *image.shape)
        return self._structure.unflatten([arrays[name] for name in self._blanks])

    def typed(self, items: Item) -> Item:
        """Returns what packing and unpacking would give, but copies no array that has the right type."""
        arrays = self._arrays_of(items)
        return self._structure.unflatten([np.asarray(arrays[name], like.dtype) for name, like in self._blanks.items()])

    def checked(self, items: Any, copy: bool) -> Item:
        """Returns a user's items in the table's types. One bad item would spoil every batch that it is drawn into."""
        if type(items) is not type(self.blank):
            raise self._misfit(f"insert got a {type(items).__name__}")
        converted = []
        for name, array in self._arrays_of(items).items():
            dtype = self._blanks[name].dtype
            if array.dtype.kind not in "biuf" or not finite_as_float32(array).all():
                raise TroupeError(f"the items' {name} holds something other than finite numbers.")
            converted.append(array.astype(dtype, copy=copy))
            if dtype.kind != "f" and not np.array_equal(converted[-1], array):
                raise self._misfit(f"the items' {name} holds values that {dtype} cannot")
        items, spaces = self._structure.unflatten(converted), self.spec.action
        for space, actions in zip(flatten(spaces, spaces), flatten(spaces, items.action), strict=True):
            if not space.is_continuous and ((actions < 0) | (actions >= space.categories.ravel())).any():
                raise TroupeError(f"the items' action is outside {space}, whose categories agents count from 0.")
        return items

    def describe(self) -> list[list[str]]:
        """Returns the name, type and shape of each of an item's arrays, in order."""
        return [[name, f"{leaf.dtype}{list(leaf.shape)}"] for name, leaf in self._blanks.items()]

    def recent_frames(self) -> set[bytes]:
        """Returns the frames that later items may still share."""
        return {*self._recent.values(), *self._older.values()}

    def _arrays_of(self, items: Item) -> dict[str, np.ndarray]:
        """Returns the arrays of a batch by name, and refuses any other structure or shape than the table's."""
        try:
            arrays = dict(zip(self._blanks, map(np.asarray, self._structure.flatten_up_to(items)), strict=True))
        except (TypeError, ValueError) as error:
            raise self._misfit(f"these items have other parts than the table's ({str(error)[:100]})") from None
        count = np.shape(items.reward)[:1] or (1,)
        for name, like in self._blanks.items():
            if arrays[name].shape != count + like.shape:
                raise self._misfit(f"the items' {name} has shape {arrays[name].shape}, not {count + like.shape}")
        return arrays

    def _misfit(self, problem: str) -> TroupeError:
        shapes = {name: ", ".join(["B", *map(str, like.shape)]) for name, like in self._blanks.items()}
        form = ", ".join(f"{name} {like.dtype}[{shapes[name]}]" for name, like in self._blanks.items())
        wanted = f"The table takes a {type(self.blank).__name__} in the agent's form: {form}; any other field is ()."
        return TroupeError(f"{problem}. {wanted}")

    def _share(self, raw: bytes) -> bytes:
        if (frame := self._recent.get(raw)) is None:
            frame = self._recent[raw] = self._older.get(raw) or bytes(cramjam.snappy.compress_raw(raw))
        return frame


def snappy_header(size: int) -> bytes:
    """Returns the start of a snappy block that holds `size` bytes."""
    header = bytearray()
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def _frame_bytes(space: Space) -> int:
    """Returns the size of the frames that this observation is stored as, or 0 if it stays in the row."""
    frame = space.size // space.shape[0] if space.is_image and space.channels_first else space.size
    return frame if space.is_image and space.dtype == np.uint8 and frame >= _SMALLEST_SHARED_FRAME else 0


def _decompress(frames: list[bytes], size: int) -> np.ndarray:
    """Decompresses all frames as one block, joined without their headers, so that other threads can run meanwhile."""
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
