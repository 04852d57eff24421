"""The `tunecast` command. Exit status: 0 done, 1 a stage or check failed, 2 bad input."""

import contextlib
import io
import json
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tunecast.errors import TunecastError
from tunecast_flows.cli import arguments


def main(argv: Sequence[str] | None = None) -> NoReturn:
    argv = sys.argv[1:] if argv is None else argv
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    reply: dict[str, Any] = {"ok": True, "error": None, "exit_status": 0, "stages": [], "checks": [], "files": []}
    shown = ""
    try:
        options = arguments.parse(argv)
        from tunecast_flows.cli import commands

        # Whatever a library prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
            fields, shown = getattr(commands, options.command)(options)
        reply |= fields
    except TunecastError as error:
        reply |= {"ok": False, "error": str(error), "exit_status": error.exit_status}
    except OSError as error:
        reply |= {
            "ok": False,
            "error": f"{error.filename or 'A file'}: {error.strerror or error}",
            "exit_status": 1,
        }
    except BaseException as error:
        # Inside a flow, Prefect turns SIGTERM into an exception of its own.
        if type(error).__name__ not in ("KeyboardInterrupt", "TerminationSignal", "CancelledError"):
            raise
        reply |= {
            "ok": False,
            "error": "Stopped. Finished work is kept, and the same command resumes.",
            "exit_status": 1,
        }
    with contextlib.suppress(BrokenPipeError):
        if "--json" in argv:
            print(json.dumps(reply), flush=True)
        elif shown:
            print(shown, flush=True)
    if not reply["ok"]:
        from tunecast.report.text import printable

        print("\n" * bool(shown) + printable(reply["error"]), file=sys.stderr)
    sys.exit(reply["exit_status"])
