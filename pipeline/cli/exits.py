"""How the command's processes end. It imports little, so that it loads early."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType

from pipeline.core.interruption import INTERRUPTED, has_listened, on_stop_signals
from pipeline.core.redaction import redact

REFUSED_OR_FAILED, GATE_FAILED = 1, 3
NEVER_BEGAN = "Interrupted before the run began. Nothing was written."

_SECONDS_TO_EXIT = 10.0


def exit_without_tracebacks(words: str = "") -> None:
    """Until the run handles signals, one prints `words` and exits. Tracebacks hide secrets."""

    def leave(number: int, frame: FrameType | None) -> None:
        if not has_listened():  # otherwise the run is over, and about to exit
            with suppress(OSError):
                os.write(2, words.encode())
            os._exit(INTERRUPTED)

    on_stop_signals(leave)
    sys.excepthook = lambda _, error, __: sys.stderr.write(
        redact("".join(traceback.format_exception(error)))
    )


def exit_soon(status: int) -> None:
    """Forces an exit after a delay, in case an interrupted stage left a thread running."""
    deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
    deadline.daemon = True
    deadline.start()
