"""Loads a whole file as one value: an image, a sound, a document or plain bytes."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.records.files import storage
from shardmill.schemas.columns.tensor_columns import dense_column
from shardmill.schemas.dtypes import BYTES, FLOAT32, STRING
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature
from shardmill.sources import unpacking
from shardmill.sources.format import MAX_RECORD_BYTES, Piece, Workspace
from shardmill.sources.text import encodings

MAX_PIXELS = 80_000_000
# Files are read in groups of this many, or fewer where they are large.
GROUP_FILES = 128
# What TensorFlow decodes in every mode. Any other image is stored as PNG.
_KEPT_AS_IT_IS = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP", re.DOTALL)
_JPEG_END = b"\xff\xd9"
_PNG_END = b"IEND\xaeB`\x82"
# What libsndfile logs for a WAV file, or for its large form RF64, that has less than it announces.
_SHORT_DATA = re.compile(
    r"^(?:data : (\d+) \(should be \d+\)|\*+ Calculated frame count .* not match .* of [1-9])",
    re.MULTILINE,
)
_UNKNOWN_LENGTHS = ("0", str(2**32 - 1), str(2**31 - 1))


@dataclass(frozen=True)
class Loader:
    """Loads files of one kind into a column, with one value for each file.

    Attributes:
      kind: `image`, `audio`, `text` or `bytes`.
      check: Whether to decode images to prove them whole. A step that decodes them does so anyway.
      resample: Whether sound of another rate than `sample_rate` is converted, or else refused.
      root, suffix: For a column of paths, the folder that they start at, and what they all end in.
    """

    kind: str
    check: bool = True
    sample_rate: int | None = None
    resample: bool = False
    channels: int = 1
    encoding: str | None = None
    root: str | None = None
    suffix: str = ""

    def feature(self, name: str) -> Feature:
        if self.kind == "audio":
            return Feature(name, FLOAT32, shape=(None,) if self.channels == 1 else (None, 2))
        return Feature(name, STRING if self.kind == "text" else BYTES)

    def column(
        self, name: str, files: Sequence[str | bytes | None]
    ) -> tuple[pa.Array, list[Fault]]:
        """The values of files, given by path or by content. Null for None, and for a fault."""
        values: list[Any] = []
        faults = []
        for row, file in enumerate(files):
            values.append(None)
            try:
                if file is not None:
                    values[-1] = self.load(file) if isinstance(file, str) else self.value(file)
            except ValueError as error:
                faults.append(Fault(row, name, str(error), "replace or remove the file"))
        feature = self.feature(name)
        if self.kind == "audio":
            return dense_column(feature, values), faults
        return pa.array(values, feature.column_type), faults

    def load(self, path: str) -> Any:
        try:
            data = _read_capped(path)
        except OSError as error:
            raise ValueError(f"the file can't be read ({error.strerror or error})") from None
        return self.value(data)

    def value(self, data: bytes) -> Any:
        """Converts a file's content to its feature's value.

        Raises ValueError, with the reason, for a file that can't be used.
        """
        data = data if self.kind == "bytes" else unpacking.unpacked(data)
        if not data and self.kind in ("image", "audio"):
            raise ValueError("the file is empty")
        if len(data) > MAX_RECORD_BYTES:
            raise ValueError(f"the file is over {MAX_RECORD_BYTES >> 20} MiB")
        if self.kind == "text":
            return self._text(data)
        if self.kind == "audio":
            return self._samples(data)
        return _image(data, self.check) if self.kind == "image" else data

    def _text(self, data: bytes) -> str:
        encoding = self.encoding or encodings.wide_encoding(data)
        try:
            return data.decode(encoding or "utf-8-sig")
        except UnicodeError:
            if encoding:
                raise ValueError(f"the text is not {encoding}; `encoding` names another") from None
            sample = encodings.sample_of(data)
            raise ValueError(encodings.not_utf8(sample, encodings.guess(sample))) from None

    def _samples(self, data: bytes) -> np.ndarray:
        import soundfile
        import soxr

        try:
            with soundfile.SoundFile(io.BytesIO(data)) as sound:
                if sound.frames * sound.channels * 4 > 4 * MAX_RECORD_BYTES:
                    raise ValueError("the sound is too long for one row")
                short = _SHORT_DATA.search(sound.extra_info)
                samples, rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
                if (short and short[1] not in _UNKNOWN_LENGTHS) or len(samples) < sound.frames:
                    raise ValueError("the sound is cut short")
        except soundfile.SoundFileError as error:
            reason = getattr(error, "error_string", str(error)).rstrip(".")
            raise ValueError(f"this is not a sound that can be decoded ({reason})") from None
        if samples.shape[1] != self.channels:
            samples = samples.mean(axis=1, keepdims=True).repeat(self.channels, axis=1)
        if self.sample_rate not in (None, rate):
            if not self.resample:
                raise ValueError(
                    f"its rate is {rate} Hz, and the first file's {self.sample_rate} Hz; "
                    "`sample_rate` converts them all"
                )
            samples = soxr.resample(samples, rate, self.sample_rate)
        return np.asarray(samples[:, 0] if self.channels == 1 else samples)


def with_decoding_cost(piece: Piece, workspace: Workspace) -> Piece:
    """A spooled piece with its `size` raised to reflect the cost of decoding its files.

    A small file may decode to a large row, so `GROUP_FILES` files count as at least a full piece.
    """
    return replace(piece, size=max(piece.size, workspace.piece_bytes * piece.scan // GROUP_FILES))


def sample_rate_of(paths: Sequence[str]) -> int | None:
    """The sample rate of the first of the files that can be read as sound."""
    import soundfile

    for path in paths:
        try:
            # Given an open file, soundfile would swallow a store's errors.
            return int(soundfile.info(io.BytesIO(_read_capped(path))).samplerate)
        except (OSError, soundfile.SoundFileError):
            continue
    return None


def _read_capped(path: str) -> bytes:
    """Reads a file, up to one byte more than a row may hold. On a store that is one request."""
    most = MAX_RECORD_BYTES + 1
    return storage.read_range(
        path, 0, most if storage.is_remote(path) else min(storage.size(path), most)
    )


def _is_animated_webp(data: bytes) -> bool:
    return data[8:16] == b"WEBPVP8X" and bool(int.from_bytes(data[20:21]) & 2)


def _image(data: bytes, check: bool) -> bytes:
    """An image in a form that TensorFlow decodes: the same bytes if it can, or else a PNG.

    Raises ValueError for a damaged or oversized image. Without `check`, an image that is kept as it
    is isn't examined.
    """
    is_kept = bool(_KEPT_AS_IT_IS.match(data)) and not _is_animated_webp(data)
    if is_kept and not check:
        return data
    from PIL import Image, ImageOps

    too_large = f"the image has over {MAX_PIXELS:,} pixels"
    try:
        # Only formats whose decoders run no other program.
        file = io.BytesIO(data)
        image: Any = Image.open(file, formats=["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM"])
        # Pillow takes the zeros of an unfinished download for pixels, and TensorFlow doesn't.
        if image.format == "JPEG" and data.find(_JPEG_END, file.tell()) < 0:
            raise ValueError("its end is cut off")
        if image.width * image.height <= MAX_PIXELS:
            if image.format == "PNG":
                image.verify()  # TensorFlow refuses a wrong checksum, which `load` overlooks.
                if _PNG_END not in data:
                    raise ValueError("its end is cut off")
                image = Image.open(io.BytesIO(data), formats=["PNG"])
            if is_kept:
                image.draft(None, (1, 1))  # A JPEG is still read to its end, at less cost.
                image.load()
                return data
            if image.format == "PPM" and image.mode == "I":
                image = image.convert("I;16")  # Pillow widens a 16-bit PGM.
            image = ImageOps.exif_transpose(image)
            if image.mode in ("I", "F"):
                raise ValueError("32-bit samples have no agreed range")
            is_plain = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
            packed = io.BytesIO()
            (image if is_plain else image.convert("RGB")).save(packed, "PNG", compress_level=1)
            return packed.getvalue()
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except Image.UnidentifiedImageError:
        raise ValueError("this is not an image that can be decoded") from None
    except Exception as error:  # Pillow's decoders raise all kinds for a damaged file.
        raise ValueError(f"the image can't be decoded ({error})") from None
    raise ValueError(too_large)
