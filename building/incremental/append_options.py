"""What an append is told to do with the rows that the dataset has: --replace, --rebuild, --keep."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmill.reader.partitions import matching
from shardmill.records.manifest import Value
from shardmill.records.versions.partitions import texts_of
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import Feature
from shardmill.schemas.language.expression import Expression


class Chosen(NamedTuple):
    """The partitions that `rebuild` and `keep` name."""

    rebuilt: frozenset[Value]
    kept: frozenset[Value]


@dataclass(frozen=True)
class AppendOptions:
    """The options of an append. The expressions are about the partition's column.

    Attributes:
      replace: Partitions that have a new or changed file are rebuilt.
      rebuild: These are rebuilt in any case, whatever they lose.
      keep: These keep their stored rows in any case, and get those of new files.
    """

    replace: bool = False
    rebuild: Expression | None = None
    keep: Expression | None = None

    @staticmethod
    def of(replace: bool, rebuild: str | None, keep: str | None) -> "AppendOptions":
        return AppendOptions(replace, _parsed(rebuild, "--rebuild"), _parsed(keep, "--keep"))

    @property
    def flags(self) -> list[str]:
        """The options that are given."""
        return [f"--{name}" for name, value in vars(self).items() if value]

    def chosen(self, values: Iterable[Value], feature: Feature | None) -> Chosen:
        """Which of these partitions the expressions name. Raises if both name one."""
        every = list(values)
        rebuilt, kept = (
            frozenset(matching(expression, every, feature) if expression else ())
            for expression in (self.rebuild, self.keep)
        )
        if both := rebuilt & kept:
            name = quoted(texts_of([min(both)], feature)[0]) if feature else "the dataset"
            raise UsageError(f"--rebuild and --keep both name {name}. Narrow one of them.")
        return Chosen(rebuilt, kept)

    @property
    def for_whole(self) -> Chosen:
        """As `chosen`, for a dataset without partitions, which counts as one."""
        return self.chosen([True], None)


def _parsed(text: Any, flag: str) -> Expression | None:
    if text is not None and not isinstance(text, str):
        raise UsageError(f'{flag} takes an expression as text, such as "true", not {quoted(text)}.')
    return None if text is None else Expression(text, flag)
