"""Generates text as a user's script would, in a process whose memory does not include torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnxruntime

from pipeline.core import telemetry
from pipeline.profiling.memory.gauges import Watch, gauge_of
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup

Feed = Mapping[str, Any]


def peaks(
    model: str | bytes,
    providers: Any,
    setup: SessionSetup,
    threads: int,
    cache_names: Mapping[str, str],
    feeds: Sequence[tuple[Feed, Feed]],
) -> Iterator[int]:
    """The process's peak resident set so far, after each prompt and the token that follows it."""
    telemetry.switch_off()
    watch = Watch(gauge_of("cpu")).start()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    setup.apply(options)
    session = onnxruntime.InferenceSession(model, options, providers=providers)
    names = [output.name for output in session.get_outputs()]
    for prompt, token in feeds:
        given = dict(zip(names, session.run(None, prompt), strict=True))
        session.run(None, {**token, **{past: given[it] for past, it in cache_names.items()}})
        watch.stop()
        del given
        yield (peak := watch.peak_bytes)
        watch.start().peak_bytes = peak
