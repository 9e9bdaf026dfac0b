"""Lets the runs on a host compute side by side, and time only one at a time with none computing.

Turns go by arrival, so a timing waits only for the work that came before it. A run gives up one
turn before it asks for the next, so no two can wait for each other.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from pipeline.core.errors import InputError
from pipeline.dag import tickets
from pipeline.dag.tickets import OwnTicket, Ticket

WAIT_VARIABLE = "QUANTSCOPE_LOCK_WAIT"
PLAIN_RUN_PATIENCE = 600.0  # seconds. A sweep's jobs wait for as long as it takes

_POLL_SECONDS = 0.1
_QUIET_SECONDS, _REMINDER_SECONDS = 1.0, 300.0
_STOPPED_SECONDS = 5.0  # profilers and debuggers stop a process for moments

Say = Callable[[str], None]


def patience(default: float = math.inf) -> float:
    """How many seconds to wait for a turn."""
    written = os.environ.get(WAIT_VARIABLE)
    if not written:
        return default
    with suppress(ValueError):
        if float(written) >= 0:
            return float(written)
    raise InputError(f"{WAIT_VARIABLE} is {written!r}. Set it to a number of seconds, or to inf.")


class HostLock:
    """One run's place in the host's queue."""

    def __init__(self, patience_seconds: float = math.inf) -> None:
        self.waited_seconds = 0.0  # over all its turns
        self._patience = patience_seconds
        self._folder = tickets.lock_folder()
        self._own: OwnTicket | None = None
        self._outer: list[Ticket] = []  # the turns of the runs whose stages started this one
        self._overtaken: set[int] = set()
        self._has_complained = False

    def take(self, alone: bool, say: Say) -> float:
        """End the present turn and wait for the next. Returns the seconds that it waited."""
        self.close()
        start = time.monotonic()
        try:
            tickets.prepare(self._folder)
            self._outer = _of_ancestors(tickets.live_tickets(self._folder))
            within = self._outer[-1].drawn_ns if self._outer else 0
            self._own = OwnTicket(self._folder, within, alone)
            self._wait(self._own, say)
        except OSError as error:
            self.close()
            if not self._has_complained:
                self._has_complained = True
                say(
                    f"cannot use the host lock in {self._folder} ({error.strerror or error}), so "
                    f"other runs may compute during a timing. Set {tickets.FOLDER_VARIABLE} to a "
                    "folder that all runs on this host can write."
                )
        waited = time.monotonic() - start
        self.waited_seconds += waited
        return waited

    def close(self) -> None:
        """End the present turn."""
        if self._own is not None:
            self._own.discard()
            self._own = None

    def company(self) -> set[int] | None:
        """The processes that work now although this turn excludes them. None if it is unknown."""
        if self._own is None or not all(ticket.alone for ticket in self._outer):
            return None
        try:
            rivals = self._rivals(self._own.ticket)
        except OSError:
            return None
        return {ticket.pid for ticket in rivals if ticket.holds and not ticket.is_stopped()}

    def _wait(self, own: OwnTicket, say: Say) -> None:
        start, next_word = time.monotonic(), _QUIET_SECONDS
        stopped_since: dict[int, float] = {}
        while True:
            ahead = self._ahead(own.ticket)
            if not ahead:
                # Claim, then look again: of two that claim at once, at least one sees the other.
                own.mark(holds=True)
                if not any(ticket.holds for ticket in self._ahead(own.ticket)):
                    return
                own.mark(holds=False)
                time.sleep(_POLL_SECONDS)
                continue
            waited = time.monotonic() - start
            stopped_since = {
                t.drawn_ns: stopped_since.get(t.drawn_ns, waited) for t in ahead if t.is_stopped()
            }
            stopped = [
                t
                for t in ahead
                if waited - stopped_since.get(t.drawn_ns, waited) > _STOPPED_SECONDS
            ]
            if stopped:
                say(f"not waiting for {_named(stopped)}: stopped, as by Ctrl-Z")
                self._overtaken.update(ticket.drawn_ns for ticket in stopped)
            elif waited >= self._patience:
                say(f"not waiting for {_named(ahead)} after {waited:.0f} s ({WAIT_VARIABLE})")
                self._overtaken.update(ticket.drawn_ns for ticket in ahead)
            else:
                if waited >= next_word:
                    next_word += _REMINDER_SECONDS
                    why = "to time alone on this host" if own.ticket.alone else "for a timing"
                    say(f"waiting {why}, behind {_named(ahead)}")
                time.sleep(_POLL_SECONDS)

    def _rivals(self, own: Ticket) -> list[Ticket]:
        """A run that a stage started works in that stage's turn, against its siblings only."""
        return [
            ticket
            for ticket in tickets.live_tickets(self._folder)
            if ticket != own and ticket.within == own.within and (ticket.alone or own.alone)
        ]

    def _ahead(self, own: Ticket) -> list[Ticket]:
        rivals = (t for t in self._rivals(own) if t.drawn_ns not in self._overtaken)
        return [ticket for ticket in rivals if ticket.holds or ticket < own]


def _of_ancestors(queue: list[Ticket]) -> list[Ticket]:
    held = [ticket for ticket in queue if ticket.holds]
    family = [psutil.Process()] if held else []
    with suppress(psutil.Error):
        while family and (parent := family[-1].parent()):
            family.append(parent)
    return [ticket for ticket in held if ticket.process() in family]


def _named(queue: list[Ticket]) -> str:
    return f"process{'es' * (len(queue) > 1)} {', '.join(str(ticket.pid) for ticket in queue)}"
