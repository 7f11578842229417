"""Finds steps that can't suit a declared type, before any data is read."""

from collections.abc import Sequence

from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.errors import UsageError
from shardmill.schemas.features import Feature, Kind, RowSchema, Shape
from shardmill.schemas.spec.model import Spec
from shardmill.sources.format import SourceFile
from shardmill.sources.media import Loader
from shardmill.sources.registry import format_of
from shardmill.transforms.chains import Chain
from shardmill.transforms.program import Program
from shardmill.transforms.user_steps.adapter import UserStep

# Where only a dtype is declared, a chain is wrong if it suits that dtype in none of these shapes.
_LARGE = 4096
_SHAPES: tuple[Shape, ...] = (
    (), (None,), (None, None), (_LARGE,), (_LARGE, _LARGE), (_LARGE, _LARGE, 3), (None, _LARGE),
)  # fmt: skip
_KINDS: tuple[Kind, ...] = ("dense", "ragged")


def check_declared_types(spec: Spec, chains: Sequence[Chain], files: Sequence[SourceFile]) -> None:
    """Raises if a chain of built-in steps can't take the type that its input is known to have."""
    if spec.map or spec.pack:  # Either may replace any feature.
        return
    reshaped, format_ = bool(spec.windows or spec.explode or spec.group), format_of(files[0])
    known = {} if reshaped else {f.name: [f] for f in format_.known_features(files[0])}
    for name, declared in spec.features.items():
        if declared.file and not reshaped:
            channels = spec.source.channels if spec.source else 1
            known[name] = [Loader(declared.file, channels=channels).feature(name)]
        elif declared.dtype and not declared.file and not format_.stores_features:
            shapes = _SHAPES if declared.shape is None or reshaped else (declared.shape,)
            known[name] = [
                Feature(name, parse_dtype(declared.dtype), kind, shape)
                for kind in _KINDS
                for shape in shapes
                if shape or kind == "dense"
            ]
    for chain in chains:
        # A user's step may work on shapes other than those that are tried here.
        is_built_in = not any(isinstance(step, UserStep) or step.taught_by for step in chain.steps)
        if (
            is_built_in
            and len(chain.inputs) == 1
            and not chain.upstream
            and chain.inputs[0] in known
        ):
            errors = [_error(feature, chain) for feature in known[chain.inputs[0]]]
            if all(errors) and errors[0]:
                raise errors[0]


def _error(feature: Feature, chain: Chain) -> UsageError | None:
    try:
        Program(RowSchema((feature,)), (chain,)).schema  # noqa: B018
    except UsageError as error:
        return error
    return None
