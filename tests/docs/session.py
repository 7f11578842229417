"""Does with a page's snippets what its reader would."""

import contextlib
import io
import re
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

import shardmill
from shardmill.cli import commands

_FILE_NAME = re.compile(r"# (\w+\.(?:yaml|py))\n")
_ADVICE = "Make it runnable here, or add it to NOT_RUN."


class Session:
    """Python is executed, `shardmill` commands run in this process, and YAML is built into `out`.

    A snippet whose first line is `# NAME.yaml` or `# NAME.py` is saved under that name, for those
    that follow to use. A block in any other language is output, which must have been printed.

    Attributes:
      built: The datasets that this section's YAML snippets gave.
      source: The source of a YAML snippet that names none.
      stand_ins: Text to replace in this section's snippets.
    """

    def __init__(self):
        self.names = {"shardmill": shardmill, "tf": tf, "np": np, "__name__": "snippet"}

    def begin(self, snippets):
        self.snippets, self.built, self.printed = snippets, [], io.StringIO()
        self.source, self.stand_ins = "data.csv", {}
        self._outputs = []

    def code(self, language):
        return next(snippet.code for snippet in self.snippets if snippet.language == language)

    def run(self):
        ways = {"python": self._python, "sh": self._shell, "yaml": self._yaml}
        for snippet in self.snippets:
            try:
                with contextlib.redirect_stdout(self.printed):
                    if named := _FILE_NAME.match(snippet.code):
                        Path(named[1]).write_text(snippet.code)
                    else:
                        ways.get(snippet.language, self._outputs.append)(snippet)
            except Exception as error:
                error.add_note(
                    f"In the snippet at {snippet}. It printed:\n{self.printed.getvalue()}"
                )
                raise

    def check_outputs(self):
        printed = " ".join(self.printed.getvalue().split())
        for snippet in self._outputs:
            for line in snippet.code.splitlines():
                assert " ".join(line.split()) in printed, f"{snippet} is not in: {printed}"

    def _local(self, text):
        for old, new in self.stand_ins.items():
            text = text.replace(old, new)
        remote = text.replace("sqlite:///", "")
        assert "://" not in remote, f"The snippet names another machine. {_ADVICE}"
        return text

    def _python(self, snippet):
        exec(compile(self._local(snippet.code), str(snippet), "exec"), self.names)

    def _shell(self, snippet):
        for words in snippet.commands():
            program, *args = map(self._local, words)
            assert program in ("shardmill", "mv"), f"{program} is unknown. {_ADVICE}"
            if program == "mv":
                shutil.move(*args)
            else:
                assert not commands.main(args, standalone_mode=False), f"{words} exited with 1"

    def _yaml(self, snippet):
        text = self._local(snippet.code)
        if not re.search("^source:", text, re.MULTILINE):
            text += f"source: {self.source}\n"
        Path("spec.yaml").write_text(text)
        self.built.append(shardmill.build("spec.yaml", "out", workers=1))
