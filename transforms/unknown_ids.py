"""Finds the ids that a vocabulary gives to tokens that it doesn't hold."""

from collections.abc import Iterator

from shardmill.schemas.features import RowSchema
from shardmill.transforms.program import Program


def unknown_ids(program: Program, schema: RowSchema) -> Iterator[tuple[str, list[int]]]:
    """Each feature of `schema` that has such ids, and their range as [start, stop]."""
    for chain in (chain for chain in program.chains if chain.name in schema):
        steps = list(zip(chain.steps, program.step_inputs[chain.name], strict=False))
        step, step_input = next(
            ((s, u) for s, u in reversed(steps) if not s.keeps_ids), (None, None)
        )
        if step is None or step_input is None or (listing := step.listing(step_input)) is None:
            continue
        if (ids := schema[chain.name].ids) is None or ids != step.output(step_input).ids:
            continue
        if listing.unknown is not None:
            yield chain.name, [at := listing.reserved.index(listing.unknown), at + 1]
        elif (size := len(listing.reserved) + len(listing.tokens) + listing.room) < ids:
            yield chain.name, [size, ids]
