"""The command line. `main` runs it, and the modules here are internal.

Each command imports what it needs itself, so that `--help` answers at once.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from typing import Any, NoReturn

import click

from shardmill.cli import build_commands, dataset_commands, history_commands
from shardmill.cli.output import standard_error
from shardmill.graphs.lean_imports import claim_process
from shardmill.schemas.errors import ShardmillError, UsageError, printable
from shardmill.schemas.extras import full_install
from shardmill.schemas.version import VERSION

__all__ = ["main"]


@click.group(
    commands=[*build_commands.COMMANDS, *dataset_commands.COMMANDS, *history_commands.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="shardmill")
def commands() -> None:
    """Raw files in, typed and counted GZIP TFRecords out.

    Start with: shardmill build data.csv --output out
    """


def main() -> NoReturn:
    """Runs the command line, and exits.

    The status is 0 when done, 1 if the data or the run failed, and 2 for a wrong command or spec.
    """
    claim_process()
    _undo_inheritance()
    errors = sys.stderr = standard_error()
    signal.signal(signal.SIGTERM, _interrupt)
    _wake_for_signals()
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with full_install("This command"):
            status = commands.main(prog_name="shardmill", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show(errors)
        status = error.exit_code
    except ShardmillError as error:
        print("Error:", "\n".join(map(printable, str(error).split("\n"))), file=errors)
        status = 2 if isinstance(error, UsageError) else 1
    except OSError as error:  # Such as a full disk behind standard output.
        print("Error:", printable(str(error)), file=errors)
        status = 1
    except (KeyboardInterrupt, click.Abort):
        print("Stopped.", file=errors)
        status = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        errors.flush()
    # Taking TensorFlow and Beam apart object by object would add a second or two.
    os._exit(status)


def _undo_inheritance() -> None:
    """Opens the streams that a scheduler left closed, and stops ignoring child processes."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for name in ("stdin", "stdout", "stderr"):  # In this order each gets its usual descriptor.
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))


def _wake_for_signals() -> None:
    """Makes sure that the main thread handles a signal promptly, even while it waits.

    Python overlooks a signal that comes just as the main thread begins to wait, until it wakes.
    That may be when a long task ends. So a thread follows each signal with a harmless one.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    signal.signal(signal.SIGURG, lambda *_: None)
    main_thread = threading.get_ident()

    def follow() -> None:
        while number := os.read(reading, 1):
            if number[0] != signal.SIGURG:
                time.sleep(0.2)
                signal.pthread_kill(main_thread, signal.SIGURG)

    threading.Thread(target=follow, daemon=True).start()


def _interrupt(number: int, frame: Any) -> None:
    raise KeyboardInterrupt
