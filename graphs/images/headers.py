"""Reads the format, size and EXIF orientation of a batch of image files, in TensorFlow ops.

TensorFlow's decoders ignore EXIF, and allocate whatever a header asks for. Pillow can't run in a
SavedModel.
"""

from typing import NamedTuple

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import offsets_from
from shardmill.graphs.values import Tensor

UNKNOWN, JPEG, PNG, GIF, BMP, PALETTE_BMP, WEBP = range(7)
# Bounds on the work that a hostile header can cause.
_MAX_SEGMENTS = 4096
_MAX_TAGS = 128
_ORIENTATION_TAG = 0x0112
_JPEG_END = b"\xff\xd9"


class Headers(NamedTuple):
    """The headers of a batch of image files, with one int64 for each file in every field.

    `height` and `width` are as stored, before the EXIF orientation is applied. `start` is
    where a PNG's first chunk of pixels begins.
    """

    kind: Tensor
    height: Tensor
    width: Tensor
    orientation: Tensor
    start: Tensor


class _Files:
    """A batch of files, read at one position in each. Beyond a file's end there are zeros."""

    def __init__(self, contents: Tensor) -> None:
        tf = tensorflow()
        joined = tf.strings.reduce_join(tf.concat([[b"\0"], contents], 0))
        self._bytes = tf.io.decode_raw(joined, tf.uint8)
        self.sizes = tf.cast(tf.strings.length(contents), tf.int64)
        self._starts = offsets_from(self.sizes)[:-1, None] + 1

    def read(self, at: Tensor, count: int) -> Tensor:
        """`count` bytes of each file, from its own position in `at`, as int64 [files, count]."""
        tf = tensorflow()
        places = at[:, None] + np.arange(count)
        inside = tf.cast(places < self.sizes[:, None], tf.int64)
        return tf.cast(tf.gather(self._bytes, (self._starts + places) * inside), tf.int64)

    def contain(self, pair: bytes, at: Tensor) -> Tensor:
        """Whether each file has these two bytes anywhere from its position on."""
        tf, starts = tensorflow(), self._starts[:, 0]
        found = tf.where((self._bytes[:-1] == pair[0]) & (self._bytes[1:] == pair[1]))[:, 0]
        return tf.searchsorted(found, starts + at) < tf.searchsorted(found, starts + self.sizes - 1)


def read_headers(contents: Tensor) -> Headers:
    tf, files = tensorflow(), _Files(contents)
    head = files.read(tf.zeros_like(files.sizes), 34)
    magic, riff = _big_endian(head, 0, 4), _big_endian(head, 12, 4)
    is_jpeg, is_png = magic // 256 == 0xFFD8FF, magic == _code(b"\x89PNG")
    is_webp = (magic == _code(b"RIFF")) & (_big_endian(head, 8, 4) == _code(b"WEBP"))
    # TensorFlow reads only plain BMPs of whole bytes a pixel, and would misread the others.
    is_bmp = (magic // 65536 == _code(b"BM")) & (_little_endian(head, 14, 4) >= 40)
    bits, packing = _little_endian(head, 28, 2), _little_endian(head, 30, 4)
    is_bmp &= (packing == 0) | ((packing == 3) & (bits == 32) & _has_usual_masks(files))
    frame, exif = _walk(files, is_jpeg, is_png, is_webp)
    sizes = files.read(frame, 4)
    bmp = (
        tf.abs(_little_endian(head, 22, 4) - head[:, 25] // 128 * (1 << 32)),
        _little_endian(head, 18, 4),
    )
    lossless = _little_endian(head, 21, 4)
    # Asked for one frame of an animated WebP, TensorFlow's decoder crashes the process.
    is_still = head[:, 20] // 2 % 2 == 0
    formats = [
        (
            _is_whole_jpeg(files, is_jpeg & (frame > 0), frame),
            JPEG,
            _big_endian(sizes, 0, 2),
            _big_endian(sizes, 2, 2),
        ),
        (is_png, PNG, _big_endian(head, 20, 4), _big_endian(head, 16, 4)),
        (magic == _code(b"GIF8"), GIF, _little_endian(head, 8, 2), _little_endian(head, 6, 2)),
        (is_bmp & ((bits == 24) | (bits == 32)), BMP, *bmp),
        (is_bmp & (bits == 8), PALETTE_BMP, *bmp),
        (
            is_webp & (riff == _code(b"VP8X")) & is_still,
            WEBP,
            _little_endian(head, 27, 3) + 1,
            _little_endian(head, 24, 3) + 1,
        ),
        (
            is_webp & (riff == _code(b"VP8L")),
            WEBP,
            lossless // 16384 % 16384 + 1,
            lossless % 16384 + 1,
        ),
        (
            is_webp & (riff == _code(b"VP8 ")),
            WEBP,
            _little_endian(head, 28, 2) % 16384,
            _little_endian(head, 26, 2) % 16384,
        ),
    ]
    matches, kinds, heights, widths = zip(*formats, strict=True)
    chosen = tf.cast(tf.stack(matches), tf.int64)
    kind, height, width = (
        tf.reduce_sum(chosen * column, 0)
        for column in (np.array(kinds)[:, None], tf.stack(heights), tf.stack(widths))
    )
    kind *= tf.cast((height > 0) & (width > 0), tf.int64)
    return Headers(kind, height, width, _orientation(files, exif), frame)


def _is_whole_jpeg(files: _Files, is_jpeg: Tensor, frame: Tensor) -> Tensor:
    """Which files are JPEGs that have their end marker.

    The decoder would fail on a file that is cut short too, but would log an error first.
    """
    tf = tensorflow()
    last = _big_endian(files.read(tf.maximum(files.sizes - 2, 0), 2), 0, 2)
    # Some cameras append other data. A thumbnail's own end comes before the frame.
    return tf.cond(
        tf.reduce_any(is_jpeg & (last != _code(_JPEG_END))),
        lambda: is_jpeg & files.contain(_JPEG_END, frame),
        lambda: is_jpeg,
    )


def _has_usual_masks(files: _Files) -> Tensor:
    """Which BMPs have the bit masks of plain BGRA pixels."""
    tf = tensorflow()
    masks = files.read(tf.zeros_like(files.sizes) + 54, 12)
    return tf.reduce_all(masks == np.array([0, 0, 255, 0, 0, 255, 0, 0, 255, 0, 0, 0]), 1)


def _walk(files: _Files, is_jpeg: Tensor, is_png: Tensor, is_webp: Tensor) -> list[Tensor]:
    """Walks each file's segments, and returns the offsets of its frame and its EXIF data.

    The frame is a JPEG's size, or a PNG's first pixels. An offset is 0 where the file has no such
    segment.
    """
    tf = tensorflow()

    def advance(at: Tensor, frame: Tensor, exif: Tensor) -> list[Tensor]:
        data, is_open = files.read(at, 14), at < files.sizes
        marker, first, second = data[:, 1], _big_endian(data, 0, 4), _big_endian(data, 4, 4)
        is_segment = (data[:, 0] == 0xFF) & (marker != 0xFF) & (marker > 1) & (marker // 8 != 0x1A)
        in_jpeg = is_open & is_jpeg & is_segment
        is_frame = (marker // 16 == 0xC) & ((marker % 4 != 0) | (marker == 0xC0))
        frame = tf.where(in_jpeg & is_frame & (frame == 0), at + 5, frame)
        is_exif = in_jpeg & (marker == 0xE1) & (second == _code(b"Exif"))
        is_chunk = (is_png & (second == _code(b"eXIf"))) | (is_webp & (first == _code(b"EXIF")))
        prefix = tf.cast(_big_endian(data, 8, 4) == _code(b"Exif"), tf.int64) * 6
        found = tf.where(is_jpeg, at + 10, at + 8 + prefix)
        exif = tf.where((is_exif | (is_open & is_chunk)) & (exif == 0), found, exif)
        jpeg = tf.where(is_segment, first % 65536 + 2, tf.ones_like(at))
        webp = (_little_endian(data, 4, 4) + 9) // 2 * 2
        has_pixels = is_png & (second == _code(b"IDAT"))
        frame, ends = tf.where(has_pixels, at, frame), (in_jpeg & (marker == 0xDA)) | has_pixels
        at += tf.where(is_jpeg, jpeg, tf.where(is_png, first + 12, webp))
        return [tf.where(ends, files.sizes, at), frame, exif]

    nowhere = tf.zeros_like(files.sizes)
    start = tf.where(is_jpeg, nowhere + 2, tf.where(is_png, nowhere + 8, nowhere + 12))
    found: list[Tensor] = tf.while_loop(
        lambda at, *_: tf.reduce_any(at < files.sizes),
        advance,
        [tf.where(is_jpeg | is_png | is_webp, start, files.sizes), nowhere, nowhere],
        maximum_iterations=_MAX_SEGMENTS,
    )
    return found[1:]


def _orientation(files: _Files, exif: Tensor) -> Tensor:
    """Each file's EXIF orientation, from 1 to 8. It is 1 if the tag is absent or invalid."""
    tf = tensorflow()
    head = files.read(exif, 8)
    is_little = head[:, 0] == ord("I")
    directory = exif + tf.where(is_little, _little_endian(head, 4, 4), _big_endian(head, 4, 4))
    table = files.read(directory, 2 + 12 * _MAX_TAGS)
    count = tf.where(is_little, _little_endian(table, 0, 2), _big_endian(table, 0, 2))
    pairs = tf.reshape(table[:, 2:], [-1, _MAX_TAGS, 6, 2])
    weights = tf.gather(np.array([[256, 1], [1, 256]]), tf.cast(is_little, tf.int32))
    shorts = tf.reduce_sum(pairs * weights[:, None, None], 3)
    is_tag = (shorts[:, :, 0] == _ORIENTATION_TAG) & (count[:, None] > np.arange(_MAX_TAGS))
    # The value should be a short. Some writers make it a long, whose other half is zero.
    values = shorts[:, :, 4] + shorts[:, :, 5] * tf.cast(shorts[:, :, 1] == 4, tf.int64)
    found = tf.reduce_max(values * tf.cast(is_tag, tf.int64), 1)
    return tf.where((exif > 0) & (found >= 1) & (found <= 8), found, tf.ones_like(found))


def _big_endian(data: Tensor, at: int, count: int) -> Tensor:
    return _weighted(data, at, 256 ** np.arange(count)[::-1])


def _little_endian(data: Tensor, at: int, count: int) -> Tensor:
    return _weighted(data, at, 256 ** np.arange(count))


def _weighted(data: Tensor, at: int, weights: np.ndarray) -> Tensor:
    tf = tensorflow()
    return tf.reduce_sum(tf.slice(data, [0, at], [-1, len(weights)]) * weights, 1)


def _code(text: bytes) -> int:
    return int.from_bytes(text, "big")
