"""Merges the statistics that each unit takes of its rows.

Each unit saves its summaries in a scratch file, and only their places pass between workers.
"""

from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.merge_tree import MergeTree
from shardmill.beam_pipelines.runtime.tasks import Plan
from shardmill.building.tasks.measure import merge_and_save, merge_split


class MergeStatistics(MergeTree):
    """Merges the parts from `save_summaries`, and gives tallies that say where the results lie."""

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, merge_and_save, merge_split, plan)
