"""Log-mel and MFCC frames of mono audio."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from shardmill.graphs.lowering import Kernel
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import lengths_of, offsets_from, owners
from shardmill.graphs.values import Tensor, Tensors
from shardmill.schemas.dtypes import FLOAT32
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.file import SpecFile
from shardmill.transforms.step import Step, StepError, StepInput

_NOT_FINITE = "is not a finite sample", "fix it, or put `impute` first"
_Milliseconds = Annotated[float, Field(gt=0, le=10_000)]
# Added before the logarithm, so that silence is finite.
_FLOOR = 1e-6
# How many samples are transformed at once, however long the recording is.
_BLOCK_SAMPLES = 1 << 19


class LogMel(Step):
    """Turns mono audio into a log-mel spectrogram of shape [frames, bands].

    Each value is ln(1e-6 + power) in a triangular HTK mel band, under a periodic Hann window.
    """

    name = "log_mel"
    main = "bands"

    bands: Annotated[int, Field(ge=1, le=1024)] = 40
    sample_rate: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    window_ms: _Milliseconds = 25
    hop_ms: _Milliseconds = 10
    min_hz: Annotated[float, Field(ge=0)] = 0
    max_hz: Annotated[float, Field(gt=0)] | None = None

    def completed(self, spec_file: SpecFile) -> Self:
        declared = getattr(spec_file.spec.source, "sample_rate", None)
        if not (rate := self.sample_rate or declared):
            raise StepError("needs the `sample_rate`. Give it here, or under `source`.")
        if declared and rate != declared:
            raise StepError(
                f"has `sample_rate: {rate}`, but the source resamples to {declared}. Leave it out."
            )
        if not self.min_hz < (self.max_hz or rate / 2) <= rate / 2:
            raise StepError(f"needs `min_hz` below `max_hz`, and that at most {rate / 2:g}.")
        step = self.model_copy(update={"sample_rate": rate})
        if min(step._samples(self.window_ms), step._samples(self.hop_ms)) < 1:
            raise StepError("has a window or hop of less than one sample. Make it longer.")
        if not step._filters().any(axis=1).all():
            raise StepError(
                f"has bands so narrow that some hold no frequency. Give fewer than {self.bands} "
                "`bands`, or a longer `window_ms`."
            )
        return step

    def output(self, step_input: StepInput) -> Feature:
        feature = step_input.feature
        if feature.dtype.family != "float" or feature.rank != 1 or feature.kind == "sparse":
            raise StepError(
                f"needs mono samples as a list of floats, but gets {feature.describe()}. "
                + (
                    f"For sound files or their paths, write `features: {{{feature.name}: "
                    "{file: audio}}`, and set `sample_rate` under `source`."
                    if feature.dtype.is_text
                    else "Put `rescale` before it for whole numbers."
                )
            )
        nullable = (0,) if feature.optional else ()
        return Feature(feature.name, FLOAT32, shape=(None, self._width()), nullable=nullable)

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, width = tensorflow(), self._width()
        window, hop = self._samples(self.window_ms), self._samples(self.hop_ms)
        positions = tf.TensorSpec([None], tf.int64)
        signature = [tf.TensorSpec([None], tf.float32), positions, positions]
        in_blocks = tf.function(self._in_blocks, signature, autograph=False)
        in_blocks.get_concrete_function()

        def apply(batch: Tensors) -> Tensors:
            samples, offsets = tf.cast(batch.values, tf.float32), batch.offsets[0]
            wrong = ~tf.math.is_finite(samples)
            wrong = wrong if batch.present is None else wrong | ~batch.present
            batch = batch.filled(samples).refusing(wrong, *_NOT_FINITE)
            lengths = lengths_of(offsets)
            counts = tf.minimum(lengths, 1 + tf.maximum(lengths - window, 0) // hop)
            firsts = offsets_from(counts)
            rows = owners(firsts)
            starts = tf.gather(offsets[:-1] - firsts[:-1] * hop, rows) + tf.range(firsts[-1]) * hop
            values = in_blocks(samples, starts, tf.gather(offsets[1:], rows))
            shapes = tf.stack([counts, tf.ones_like(counts) * width], 1)
            return Tensors(values, (firsts * width,), batch.valid, shapes, faults=batch.faults)

        return Kernel(apply, refusals=[_NOT_FINITE])

    def _in_blocks(self, samples: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """The flat values of the frames at `starts`. Samples from `ends` on count as zero."""
        tf, window = tensorflow(), self._samples(self.window_ms)
        hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window) / window)
        block = max(1, _BLOCK_SAMPLES // window)
        blocks = (tf.size(starts) + block - 1) // block

        def add(number: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
            chosen = slice(number * block, (number + 1) * block)
            places = starts[chosen][:, None] + np.arange(window)
            last = ends[chosen][:, None] - 1
            frames = tf.where(places > last, 0.0, tf.gather(samples, tf.minimum(places, last)))
            spectrum = tf.signal.rfft(tf.cast(frames, tf.float64) * hann, [self._fft_length()])
            power = tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))
            logs = tf.cast(
                tf.math.log(_ordered_matmul(power, self._filters()) + _FLOOR), tf.float32
            )
            return number + 1, found.write(number, tf.reshape(self._finish(logs), [-1]))

        found = tf.TensorArray(tf.float32, blocks + 1, infer_shape=False, element_shape=[None])
        found = found.write(blocks, tf.zeros([0]))
        _, found = tf.while_loop(lambda n, _: n < blocks, add, (0, found), parallel_iterations=1)
        return found.concat()

    def _finish(self, logs: Tensor) -> Tensor:
        """A frame's output, from its log-mel bands. `Mfcc` overrides this."""
        return logs

    def _width(self) -> int:
        return self.bands

    def _samples(self, milliseconds: float) -> int:
        return round(milliseconds * (self.sample_rate or 0) / 1000)

    def _fft_length(self) -> int:
        return 1 << math.ceil(math.log2(self._samples(self.window_ms)))

    def _filters(self) -> np.ndarray:
        """The mel filter bank, as weights of shape [bands, frequencies]."""
        rate = self.sample_rate or 0
        mels = np.log1p(np.fft.rfftfreq(self._fft_length(), 1 / rate) / 700)
        low, high = np.log1p(np.array([self.min_hz, self.max_hz or rate / 2]) / 700)
        edges, spacing = np.linspace(low, high, self.bands + 2, retstep=True)
        weights = 1 - np.abs(mels - edges[1:-1, None]) / spacing
        return np.where(weights > 1e-12, weights, 0.0)


class Mfcc(LogMel):
    """Turns mono audio into the first `coefficients` of each log-mel frame's orthonormal DCT-II."""

    name = "mfcc"
    main = "coefficients"

    coefficients: Annotated[int, Field(ge=1)] = 13

    @model_validator(mode="after")
    def _within_the_bands(self) -> Self:
        if self.coefficients > self.bands:
            raise ValueError(f"there are at most as many `coefficients` as `bands`, {self.bands}.")
        return self

    def _finish(self, logs: Tensor) -> Tensor:
        tf, orders = tensorflow(), np.arange(self.coefficients)[:, None]
        basis = np.cos(np.pi * orders * (np.arange(self.bands) + 0.5) / self.bands)
        basis *= np.sqrt(np.where(orders, 2, 1) / self.bands)
        return tf.cast(_ordered_matmul(tf.cast(logs, tf.float64), basis), tf.float32)

    def _width(self) -> int:
        return self.coefficients


def _ordered_matmul(frames: Tensor, weights: np.ndarray) -> Tensor:
    """`frames @ weights.T`, summed in one fixed order; `matmul`'s depends on batch and threads."""
    tf = tensorflow()
    return tf.transpose(
        tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=np.argwhere(weights),
            a_values=weights[weights != 0],
            a_shape=np.array(weights.shape, np.int64),
            b=tf.transpose(frames),
        )
    )
