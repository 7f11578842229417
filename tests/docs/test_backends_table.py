"""The manual's table of which steps need TensorFlow. Running this module renews it."""

import re

from shardmill.transforms.steps import STEPS
from tests.docs.pages import ROOT

PAGE = ROOT / "docs" / "steps.md"
TABLE = re.compile(r"\| Runs on \| Steps \|\n(\|.*\n)+")


def renewed(page):
    def names(*, needs):
        return ", ".join(f"`{n}`" for n, step in STEPS.items() if step.needs_tensorflow() == needs)

    table = (
        "| Runs on | Steps |\n|---|---|\n"
        f"| NumPy or TensorFlow | {names(needs=False)} |\n"
        f"| TensorFlow only | {names(needs=True)}, your own steps and a `preprocessing_fn` |\n"
    )
    assert TABLE.search(page)
    return TABLE.sub(table, page)


def test_the_table_of_steps_that_need_tensorflow_is_current():
    page = PAGE.read_text()
    assert page == renewed(page), "Run `python -m tests.docs.test_backends_table`."


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
