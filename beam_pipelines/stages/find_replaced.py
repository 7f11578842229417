"""For `--replace`: looks into new and changed files, to learn which partitions to rebuild."""

import apache_beam as beam

from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.stages.survey import surveys
from shardmill.building.plan.states import Started
from shardmill.building.tasks.find_replaced import add_old_files, group_fresh_files
from shardmill.building.tasks.work import Skip
from shardmill.rows.survey import Survey


class FindReplaced(Stage):
    """Finds the partitions of new and changed files, and adds their other files to the inputs.

    It reads nothing if the files' folders name their partitions.
    """

    def expand(self, started: beam.PCollection[Started | Skip]) -> beam.PCollection[Started | Skip]:
        dealt = started | Deal(self.job, group_fresh_files, self.job.is_alone)
        return (dealt.state, *surveys(dealt, self.job)) | Conclude(self.job, add_old_files, Survey)
