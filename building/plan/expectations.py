"""Checks a build's statistics against the spec's `expect`."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.records.files import storage
from shardmill.records.manifest import read_current
from shardmill.records.names import MANIFEST
from shardmill.records.versions.opening import open_stored
from shardmill.schemas.errors import ShardmillError
from shardmill.schemas.spec.file import SpecFile
from shardmill.sources.format import Note
from shardmill.stats import expectations, files
from shardmill.stats.measure import Measurer
from shardmill.stats.summary import Statistics


@dataclass(frozen=True)
class Expectations:
    """A spec's `expect`. `baseline` has the statistics that drift is measured against."""

    spec_file: SpecFile
    baseline: Statistics | None = None
    notes: tuple[Note, ...] = ()

    @staticmethod
    def of(spec_file: SpecFile, output: str) -> "Expectations":
        """Reads the baseline, so that a wrong one is found before any data is read."""
        if (drift := spec_file.spec.expect.drift) is None:
            return Expectations(spec_file)
        try:
            folder = storage.locate(drift.against, spec_file.folder) if drift.against else output
            if folder != output:
                return Expectations(spec_file, files.read(open_stored(folder)))
            baseline = files.find(open_stored(output)) if read_current(output) else None
        except ShardmillError as error:
            raise ShardmillError(f"{spec_file.where('expect', 'drift')}: {error}") from None
        if baseline and baseline.splits:
            return Expectations(spec_file, baseline)
        text = "drift is not checked, since no earlier build here has statistics"
        is_surprising = storage.exists(storage.join(output, MANIFEST))
        return Expectations(spec_file, None, (Note(text, is_surprising),))

    def check_names(self, measurer: Measurer, splits: Sequence[str]) -> None:
        """Raises if `expect` names a feature or a split that the build won't have."""
        features = {name: measurer.written[name] for name in measurer.written.names}
        features |= {name: measurer.raw[name] for name in measurer.sources}
        counted = {n for m in measurer.unknown_ids for n in (m, *measurer.origins.get(m, ()))}
        expectations.check_names(self.spec_file, features, splits, counted)

    def judge(self, new: Statistics) -> None:
        """Raises if the new rows' statistics break an expectation."""
        expectations.judge(self.spec_file, new, self.baseline)
