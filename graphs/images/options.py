"""How an image file becomes pixels: the arguments of `decode_image`, as a step or a function."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, field_validator, model_validator

from shardmill.schemas.features import Shape
from shardmill.schemas.spec.model import Section

_Side = Annotated[StrictInt, Field(ge=1, le=16_384)]
_Level = Annotated[int, Field(ge=0, le=255)]
Pair = Annotated[
    tuple[_Side, _Side],
    BeforeValidator(lambda v: (v, v) if isinstance(v, int) else v, _Side | tuple[_Side, _Side]),
]

# The default pixel limits. An image that is resized is at full size only while it is decoded, so
# it may be much larger than one that is kept as it is.
_RESIZED_PIXELS = 100_000_000
_KEPT_PIXELS = 1 << 21
# A JPEG is decoded at a half, a quarter or an eighth while that leaves this many pixels for each
# one of the result, along both sides. Pillow's `thumbnail` keeps the same margin.
JPEG_MARGIN = 2
LUMA = (0.299, 0.587, 0.114)
UNDECODABLE = (
    "can't be decoded: it is not a whole JPEG, PNG, GIF, BMP or still WebP image",
    "replace or remove the file, or convert it to PNG",
)


class Resizing(Section):
    """The resizing arguments that images, masks and boxes must share to stay aligned."""

    size: Pair | None = None
    resize: Literal["stretch", "crop", "pad"] = "stretch"
    max_pixels: Annotated[int, Field(ge=1, le=1 << 28)] | None = None

    @field_validator("resize", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return "crop" if value in ("center_crop", "centre_crop") else value

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.size is None and self.model_fields_set & {"resize", "method"}:
            raise ValueError("`resize` and `method` need a `size`.")
        return self

    @property
    def pixel_limit(self) -> int:
        return self.max_pixels or (_RESIZED_PIXELS if self.size else _KEPT_PIXELS)

    @property
    def too_large(self) -> tuple[str, str]:
        """The reason and the fix for refusing an image of over `pixel_limit` pixels."""
        fix = "raise `max_pixels`" + ("" if self.size else ", or give a `size`")
        return f"is an image of over {self.pixel_limit:,} pixels", fix


class ImageOptions(Resizing):
    """The arguments of `decode_image`."""

    channels: Literal[1, 3, 4] = 3
    method: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear"
    background: tuple[_Level, _Level, _Level] | None = None

    @field_validator("background", mode="before")
    @classmethod
    def _one_level_is_grey(cls, value: Any) -> Any:
        return (value,) * 3 if isinstance(value, int) else value

    @model_validator(mode="after")
    def _background_has_no_alpha(self) -> Self:
        if self.background and self.channels == 4:
            raise ValueError("a `background` replaces transparency, so give 1 or 3 `channels`.")
        return self

    @property
    def shape(self) -> Shape:
        return (*(self.size or (None, None)), self.channels)

    @property
    def refusals(self) -> list[tuple[str, str]]:
        """The reason and the fix for each way in which the decoder refuses a file."""
        return [UNDECODABLE, self.too_large]
