"""Fills in the templates. Jinja escapes every value, so that users' text stays text."""

import base64
import functools
import hashlib
import importlib.resources
import itertools
import posixpath
from typing import Any

import jinja2

from shardmill.records.manifest import Stored
from shardmill.report import cards, charts, samples
from shardmill.schemas.errors import printable
from shardmill.stats import files, findings, values
from shardmill.stats.summary import SplitSummary, Statistics
from shardmill.stats.timeline import timeline

_COLOURS = 6
_SAMPLED_SPLITS = 6
_NOTEBOOK_FEATURES = 50


def report_of(stored: Stored) -> str:
    """One HTML page that needs no other file, and no network."""
    statistics, manifest = files.read(stored), stored.manifest
    total, label = statistics.total(), _label(stored)
    found = findings.findings_of(statistics, total, label)
    flags: dict[str, dict[str, None]] = {}
    for finding in (finding for finding in found if finding.kind != "identical"):
        flags.setdefault(finding.subject, {})[finding.kind] = None
    tokens = {name: cards.tokens_of(stored, own) for name, own in total.written.items()}
    shown = cards.cards_of(stored, statistics, total, tokens)
    anchors = {
        source: at for at, card in reversed(list(enumerate(shown))) for source in card.sources
    }
    script = _file("search.js")
    return _template("report.html").render(
        **_basics(stored),
        findings={kind: list(own) for kind, own in itertools.groupby(found, lambda f: f.kind)},
        kinds=findings.KINDS,
        flags=flags,
        cards=shown,
        anchors=anchors | {card.name: at for at, card in enumerate(shown)},
        balances=_balances(stored, statistics, total),
        is_appended=sum(own.rows for own in manifest.splits.values()) != manifest.ledger.written,
        samples={
            name: samples.sample_of(stored, name, tokens)
            for name in list(statistics.splits)[:_SAMPLED_SPLITS]
        },
        timeline=list(timeline(stored)),
        rows_without_raw=statistics.rows_without_raw(total),
        rejects=samples.rejects_of(stored),
        style=_file("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def notebook_summary(stored: Stored) -> str:
    """A fragment of HTML. Without statistics, it has only what the manifest tells."""
    manifest, statistics = stored.manifest, files.find(stored)
    is_whole = (
        statistics
        and statistics.splits
        and all(name in statistics.splits for name, rows in manifest.counts.items() if rows)
    )
    total = statistics.total() if statistics and is_whole else SplitSummary(0)
    found = (
        findings.findings_of(statistics, total, _label(stored)) if statistics and is_whole else []
    )
    rows = []
    for name in manifest.schema.names[:_NOTEBOOK_FEATURES]:
        summary = total.written.get(name)
        chart = summary and charts.chart_of(
            {"all": summary}, summary, cards.tokens_of(stored, summary)
        )
        missing = sum(split.missing.get(name, 0) for split in manifest.splits.values())
        rows.append((manifest.schema[name], missing, chart))
    return _template("notebook.html").render(
        **_basics(stored), rows=rows, findings=found, kinds=findings.KINDS
    )


def _basics(stored: Stored) -> dict[str, Any]:
    manifest = stored.manifest
    return {
        "title": posixpath.basename(stored.root.rstrip("/")),
        "manifest": manifest,
        "label": _label(stored),
        "total_rows": sum(split.rows for split in manifest.splits.values()),
        "colours": {name: at % _COLOURS for at, name in enumerate(manifest.splits)},
    }


def _label(stored: Stored) -> list[str]:
    return stored.manifest.schema.resolve(stored.manifest.label, "label")


def _balances(stored: Stored, statistics: Statistics, total: SplitSummary) -> dict[str, Any]:
    found = {}
    for name in _label(stored):
        summary = total.written.get(name)
        if summary and summary.values and values.has_few_values(summary):
            splits = {n: s.written[name] for n, s in statistics.splits.items() if name in s.written}
            found[name] = charts.bars_of(splits, summary, cards.tokens_of(stored, summary), 12)
    return found


def _file(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_file),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.filters |= {"percent": values.percent, "count": "{:,}".format}
    return environment.get_template(name)


def _visible(value: Any) -> Any:
    """Escapes control characters, so that none can hide or reorder the text around it."""
    return printable(value) if type(value) is str else value
