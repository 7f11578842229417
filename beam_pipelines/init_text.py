"""The text of the spec that `init` writes. Whatever might not build is left as a comment."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import yaml

from shardmill.rows.rejects import Reject
from shardmill.schemas.errors import listed, printable
from shardmill.schemas.spec.escaping import escaped
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.inference.columns import Column
from shardmill.stats import values
from shardmill.stats.findings import KINDS, PROSE_BYTES, flaw_of
from shardmill.stats.summary import SplitSummary, Summary

_LABELS = ("label", "target", "class", "y")
_CODES = re.compile(r"(^|[\W_])(id|zip|code|postcode|tract)$", re.IGNORECASE)
# The last words in the names of columns that hold a part of a date, and the values that it takes.
_CALENDAR = {
    "year": (1000, 2200), "quarter": (1, 4), "month": (0, 12), "weekday": (0, 7),
    "day_of_week": (0, 7), "hour": (0, 24),
}  # fmt: skip
_PLAIN = re.compile(r"(?!(null|true|false)$)[a-z_/][\w./-]*", re.IGNORECASE | re.ASCII)
_SPELLINGS = ("?", "NA", "N/A", "n/a", "NaN", "null", "NULL", "None")
_TOP_K = 20_000
_COMMENT_COLUMN = 60

# A line of YAML, and its comment.
_Line = tuple[str, str]


@dataclass(frozen=True)
class DataProfile:
    """What `init` learned of the data."""

    paths: list[str]
    media: str | None
    sample_rate: int | None
    columns: Sequence[Column]
    total: SplitSummary
    splits: list[str]
    label: tuple[str, ...]
    rejected: int
    first_rejects: list[Reject]
    notes: list[str]


def spec_text(profile: DataProfile) -> str:
    features = profile.total.written
    named = [name for name in features if name.lower() in _LABELS and not features[name].blank]
    label = next(iter([*profile.label, *named]), None)
    flaws = {
        name: flaw for name, own in features.items() if name != label and (flaw := flaw_of(own))
    }
    if profile.media and "path" in features:
        flaws["path"] = ("id", "the file's name")
    blocks = [
        [
            f"# Drafted by `shardmill init` from {profile.total.rows:,} rows. It builds as it is:",
            "#   shardmill build THIS_FILE --output out",
            "# `shardmill schema` prints a JSON Schema, with which editors complete and check it.",
        ],
        [
            "source:",
            f"  path: {_paths(profile.paths)}",
            *_missing(features),
            *(f"  # Detected: {printable(note)}" for note in profile.notes[:10]),
        ],
        _section(
            "The types that were inferred, pinned so that other data can't change them.",
            "features",
            [
                _declared(c, features[c.feature.name], c.feature.name == label)
                for c in profile.columns
                if _is_pinned(c, profile)
            ],
        ),
        [
            "# Divides `train`. Rows with equal values, or with one `key`, share a split.",
            "# splits:",
            "#   ratios: {train: 0.8, validation: 0.1, test: 0.1}",
        ],
        _section(
            "Suggestions, fitted on `train`. A feature that isn't named is stored as it is.",
            "transforms",
            [
                line
                for name, summary in features.items()
                if name not in flaws and TRAIN in profile.splits
                for line in _suggested(name, summary, name == label, profile)
            ],
        ),
        _drop(flaws),
        [
            "# What `load(label=True)` splits off.",
            f"label: {_value(label)}" if label else "# label: NAME",
        ],
        _rejects(profile),
        [
            "# A build that breaks one of these is not published.",
            "# expect:",
            f"#   rows: {{min: {max(1, profile.total.rows // 2)}}}",
            "#   features:",
            f"#     {_key(label or next(iter(features)))}: {{max_missing: 0}}",
            "#   drift: true  # Against the build that this one replaces, or is appended to.",
        ],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _paths(paths: list[str]) -> str:
    return _value(paths[0]) if len(paths) == 1 else f"[{', '.join(map(_value, paths))}]"


def _section(comment: str, key: str, entries: list[_Line]) -> list[str]:
    return [f"# {comment}", f"{key}:", *_commented(entries, "  ")] if entries else []


def _commented(entries: list[_Line], indent: str) -> list[str]:
    width = max((len(text) for text, _ in entries if len(text) <= _COMMENT_COLUMN), default=0)
    return [
        f"{indent}{text:{width}}  # {printable(comment)}" if comment else indent + text
        for text, comment in entries
    ]


def _missing(features: dict[str, Summary]) -> list[str]:
    """A suggested `missing`, as only the user knows whether the text NA is missing or Namibia."""
    found = {
        name: [value for value, _ in values.top_values(own, 20) if value in _SPELLINGS]
        for name, own in features.items()
        if own.tokens
    }
    spellings = dict.fromkeys(value for own in found.values() for value in own)
    if not spellings:
        return []
    return [
        f"  # {listed(spellings)} is read as text in {listed((n for n in found if found[n]), 4)}.",
        "  # If it means that a value is missing, say so:",
        f"  # missing: [{', '.join(map(_key, spellings))}]",
    ]


def _is_pinned(column: Column, profile: DataProfile) -> bool:
    return not column.marker and column.feature.name in profile.total.written


def _is_numbered(summary: Summary) -> bool:
    """Whether it is text that holds just whole numbers, as the names of class folders may be."""
    if summary.feature.dtype.family != "string" or not summary.is_exact or not summary.distinct:
        return False
    tokens = values.top_values(summary, summary.distinct)
    return all(re.fullmatch("0|[1-9][0-9]{0,8}", token) for token, _ in tokens)


def _declared(column: Column, summary: Summary, is_label: bool) -> _Line:
    """A column's line under `features`, and a comment on its values."""
    feature = column.feature
    if not summary.values:
        return f"# {_key(feature.name)}: {_key(feature.dtype.name)}", "no value tells its type"
    keys = {"dtype": "int64" if is_label and _is_numbered(summary) else _key(feature.dtype.name)}
    if feature.kind == "dense" and feature.shape and feature.is_static:
        keys["shape"] = str(list(feature.shape))
    if feature.optional:
        keys["optional"] = "true"
    entry = ", ".join(f"{key}: {value}" for key, value in keys.items())
    entry = f"{{{entry}}}" if len(keys) > 1 else keys["dtype"]
    return f"{_key(feature.name)}: {entry}", _described(summary)


def _described(summary: Summary) -> str:
    feature, numbers = summary.feature, summary.numbers
    parts = [] if feature.is_scalar else [feature.describe()]
    if numbers and numbers.count:
        low, high = (values.number_text(n, feature.dtype) for n in (numbers.min, numbers.max))
        parts.append(f"{low} to {high}")
    elif summary.tokens and feature.dtype.family == "string":
        top = [label for label, _ in values.top_values(summary, 3)]
        if summary.distinct == len(top) and sum(map(len, top)) <= 30:
            parts.append(listed(top))
        else:
            parts.append(f"{'' if summary.is_exact else 'about '}{summary.distinct:,} distinct")
    parts += [f"{values.percent(summary.blank_share)} missing"] if summary.blank else []
    return "; ".join(parts)


def _suggested(
    name: str, summary: Summary, is_label: bool, profile: DataProfile
) -> Iterator[_Line]:
    """Yields the line under `transforms` that suits a feature, if any does."""
    feature, numbers, key = summary.feature, summary.numbers, _key(name)
    family = feature.dtype.family
    limited = f"{{vocabulary: {{top_k: {_TOP_K}}}}}"
    vocabulary = limited if summary.distinct is None or summary.distinct > _TOP_K else "vocabulary"
    # Other splits may hold classes or features that `train` lacks.
    comment = "# " * (len(profile.splits) > 1 and (is_label or bool(summary.blank)))
    if not summary.values or summary.rows < profile.total.rows:
        return
    if is_label:
        if family == "string" and None in feature.shape:
            steps = "[{vocabulary: {padding: true}}]"
            yield f"{comment}{key}: {steps}", "classes in sorted order, after 0 for padding"
        elif family == "string":
            yield f"{comment}{key}: [vocabulary]", "classes, in sorted order"
    elif profile.media == name == "image":
        yield (
            f"{key}: [{{decode_image: {{size: [224, 224], channels: 3}}}}]",
            "upright uint8 pixels",
        )
    elif profile.media == name == "audio":
        yield f"{key}: [{{log_mel: {{sample_rate: {profile.sample_rate}}}}}]", "a spectrogram"
    elif family == "string" and summary.lengths:
        if feature.is_scalar and summary.lengths.mean > PROSE_BYTES:
            yield f"{key}: [tokenize, {limited}]", "free text"
        else:
            yield f"{key}: [{vocabulary}]", ""
    elif not feature.is_scalar or not numbers or not numbers.count or numbers.infinite:
        return
    elif family in ("date", "timestamp") and f"{name}_parts" not in profile.total.written:
        parts = "month, day_of_week" + ", hour" * (family == "timestamp")
        steps = f"[{{date_part: [{parts}]}}]"
        yield f"{_key(f'{name}_parts')}: {{from: {_value(name)}, steps: {steps}}}", ""
    elif family == "int" and _CODES.search(name):
        yield f"{key}: [{vocabulary}]", "a code, to judge by its name"
    elif family == "int" and _is_date_part(name, numbers.min, numbers.max):
        yield f"{key}: [vocabulary]", "a part of a date, to judge by its name"
    elif family in ("int", "float", "decimal") and not feature.dtype.is_text:
        if family == "int" and numbers.min >= 0 and numbers.max <= 1:
            return
        median = float(numbers.ranks.quantiles([0.5])[0])
        is_tailed = numbers.min >= 0 and numbers.deviation > numbers.mean > median
        chain = ["{impute: median}"] * bool(summary.blank) + ["log1p"] * is_tailed + ["z_score"]
        yield f"{comment}{key}: [{', '.join(chain)}]", "a long tail" * is_tailed


def _is_date_part(name: str, least: float, greatest: float) -> bool:
    words = "_" + re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return "_per_" not in words and any(
        words.endswith(f"_{part}") and low <= least and greatest <= high
        for part, (low, high) in _CALENDAR.items()
    )


def _drop(flaws: dict[str, tuple[str, str]]) -> list[str]:
    entries = [
        (f"- {_value(name)}", text if kind != "id" else f"{KINDS[kind][0].lower()}: {text}")
        for name, (kind, text) in flaws.items()
    ]
    lines = ["# A model will hardly learn from these.", "# drop:", *_commented(entries, "#   ")]
    return lines if flaws else []


def _rejects(profile: DataProfile) -> list[str]:
    if not profile.rejected:
        return []
    return [
        "# Some rows can't be read. This leaves them out; without it they fail the build.",
        *(f"#   {printable(str(reject))}" for reject in profile.first_rejects),
        f"rejects: {{max_rows: {profile.rejected}}}",
    ]


def _key(text: str) -> str:
    """Text as a YAML key, quoted if it has to be."""
    if _PLAIN.fullmatch(text):
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=1 << 30).strip()


def _value(text: str) -> str:
    """Text as a YAML value, in which a `${NAME}` must be escaped. In a key it needn't be."""
    return _key(escaped(text))
