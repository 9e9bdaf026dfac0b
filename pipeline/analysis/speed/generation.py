"""Times a language model for `latency`: a prefill and a decode step at each length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pipeline.analysis.speed.attempts import attempt, noisy_timing
from pipeline.analysis.speed.batches import listed
from pipeline.analysis.speed.options import LatencyOptions
from pipeline.analysis.speed.side_by_side import Case
from pipeline.core.errors import InputError
from pipeline.core.measurements import TIMINGS, measured
from pipeline.core.results import Finding, Measurement, Row
from pipeline.data.batch import Batch
from pipeline.data.model_facts import facts_of
from pipeline.models.base import Model
from pipeline.models.onnx import ops
from pipeline.models.onnx.kv_cache import MASK, POSITIONS, TOKENS, completed
from pipeline.models.onnx.model import has_kv_cache
from pipeline.profiling.timing.figures import Timing
from pipeline.profiling.timing.settings import Budget, Launch
from pipeline.report.formats import cell

_LENGTHS = 128, 32, 512
_SIDE_ROUNDS = 3  # rounds of slow calls at the later lengths, which no limit uses
# The table's position among the inputs.
_ROTARY_TABLES = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}
_RATIO = ("speedup", "speedup_low", "speedup_high", "verdict", "noise")
_NO_CACHE = "decoding is timed only for an ONNX file with a key-value cache"
_DECODE = ("runs", "mean_ms", "p90_ms", "p99_ms", "iqr_ms", "min_ms", "sample_ms", "fps")
_COMMON = ("common_speedup", "common_speedup_low", "common_speedup_high")


class Generation:
    """Times language models. The first of its `lengths` fills a model's row of `timings`."""

    def __init__(self, models: Mapping[str, Model], first: Batch, options: LatencyOptions) -> None:
        self._models, self._options, self._first = models, options, first
        self.rows: list[Row] = []  # for every length
        tokens = first.token_ids
        if tokens.ndim != 2 or tokens.is_floating_point():
            raise InputError(f"a language model is timed on tokens, but the data has no '{TOKENS}'")
        self._text = tokens[first.named[MASK] != 0] if MASK in first.named else tokens.flatten()
        known = [n for it in models.values() if (n := _context(it))]
        # Where no model states its context, only the data's own length is known to fit.
        given = listed(options.context_lengths or [])
        most = min(known, default=max(given or [tokens.shape[1], 2]))
        self.lengths = listed([min(length, most) for length in given or _LENGTHS])

    def case(self, size: int, launch: Launch, budget: Budget) -> Case:
        """The prompts to time, followed by the decode steps of the models that have a cache."""
        prompts = [self._prompt(size, length) for length in self.lengths]
        pools = {
            name: [*prompts, *(self.step(model, size, length) for length in self.lengths)]
            for name, model in self._models.items()
            if has_kv_cache(model)
        }
        seconds = budget.max_seconds and budget.max_seconds / 2
        side = replace(budget, max_seconds=seconds, slow_rounds=_SIDE_ROUNDS)
        decoding = [budget, *[side] * (len(prompts) - 1)]
        # A prefill takes long, and the separately timed first call has already warmed it up.
        budgets = [*(replace(it, warmup=it.warmup or 0) for it in decoding), *decoding]
        return Case(prompts, launch, pools, budgets)

    def _prompt(self, size: int, length: int) -> Batch:
        """The data's text with no padding, repeated to fill the length."""
        tokens = self._text[torch.arange(size * length) % len(self._text)].view(size, length)
        given = {TOKENS: tokens, MASK: torch.ones_like(tokens, dtype=torch.int64)}
        given[POSITIONS] = given[MASK].cumsum(1) - 1
        if TOKENS not in self._first.named:
            return Batch((tokens,), self._first.names)
        names = tuple(name for name in self._first.named if name in given)
        return Batch(tuple(map(given.__getitem__, names)), names)

    def step(self, model: Any, size: int, length: int) -> Batch:
        """The inputs for decoding one token after a cache of `length - 1`. The cache holds random
        values, which do not affect the time."""
        last = Batch((self._text[:1].repeat(size, 1),), (TOKENS,))
        draw = torch.Generator().manual_seed(0)
        past = {
            name: torch.randn(*it.shape[:2], length - 1, it.shape[3], generator=draw).to(it)
            for name, it in completed(last, model.inputs).named.items()
            if name in model.cache_names
        }
        return completed(last, model.inputs, past)

    def read(self, labels: Row, case: Case, timings: Sequence[Timing]) -> tuple[Timing, Row]:
        """The Timing for a model's row of `timings`, and the columns to add or to replace."""
        model, size, count = self._models[labels["model"]], labels["batch_size"], len(self.lengths)
        steps = case.own_pools.get(labels["model"], ())[count:]
        peaks, no_peak = self._peaks(model, case) if steps else ({}, None)
        own = []
        for at, length in enumerate(self.lengths):
            prefill, decode = timings[at], timings[count + at] if steps else None
            row: Row = {"context_length": length, "reference": prefill.reference}
            row["decode_tokens_per_s"] = decode and 1000 * size / decode.median_ms
            row["prefill_tokens_per_s"] = 1000 * size * length / prefill.median_ms
            row["first_token_ms"] = prefill.median_ms
            row |= {key: getattr(decode, key, None) for key in ("median_ms", *_RATIO)}
            row |= {f"prefill_{key}": getattr(prefill, key) for key in (*_RATIO, "runs")}
            row["cache_bytes"] = _cache_bytes(model, steps[at]) if steps else None
            row["process_peak_bytes"] = peaks.get(length)
            own.append(row | {"reason": no_peak if steps else _NO_CACHE})
        self.rows += sorted((labels | row for row in own), key=lambda row: row["context_length"])
        return (
            (timings[count], own[0])
            if steps
            else (timings[0], own[0] | dict.fromkeys(_DECODE + _COMMON))
        )

    def _peaks(self, model: Model, case: Case) -> tuple[dict[int, int], str | None]:
        if not self._options.peak_memory:
            return {}, "peak memory was not measured, because `peak_memory` is off"
        if case.launch.device != "cpu":
            return {}, "peak memory is measured only on the CPU"
        lengths, size = sorted(self.lengths), len(case.pool[0])
        pairs = [(self._prompt(size, n - 1), self.step(model, size, n)) for n in lengths]
        how = pairs, case.launch.threads, self._options.timeout_seconds
        found = attempt(model.backend.generation_peaks, model, *how)
        why = found.reason and f"peak memory was not measured: {found.reason}"
        return dict(zip(lengths, found.value or (), strict=False)), why

    def findings(self) -> Iterator[Finding]:
        for model in self._models:
            own = [it for it in self.rows if it["model"] == model and not it["simulated"]]
            quiet = (row for row in own if not row["prefill_noise"])
            if slower := [row for row in quiet if row["prefill_verdict"] == "slower"]:
                worst = min(slower, key=lambda row: row["prefill_speedup"])
                message = (
                    "the model reads a prompt of {context_length} tokens at {prefill_speedup:.2f}× "
                    "the speed of {reference} (95% interval {prefill_speedup_low:.2f} to "
                    "{prefill_speedup_high:.2f}), so the first token takes {ms} ms"
                ).format(**worst, ms=cell("", worst["first_token_ms"]))
                yield Finding(
                    code="slower_prefill",
                    severity="warning",
                    model=model,
                    message=message,
                    advice="Small weights speed up decoding, which is limited by memory, but not "
                    "the prefill, which is limited by arithmetic. This matters if prompts are long "
                    "and answers are short. To speed up the prefill, use fewer 8-bit layers or "
                    "larger blocks.",
                )
            main = [row for row in own if row["context_length"] == self.lengths[0]]
            # Noisy decoding has its own finding.
            noisy = (it["prefill_noise"] for it in main if not it["noise"])
            if noise := next(filter(None, noisy), None):
                yield noisy_timing(model, f"in the prefill, {noise}")


def generation_measurements(row: Row) -> list[Measurement]:
    """The measurements of a `timings` row. Prefill and decoding each have their own noise, and only
    a null figure carries the reason."""
    decoding = row | {"reason": None if row["median_ms"] else row["reason"]}
    prefill = row | {"reason": None, "noise": row["prefill_noise"]}
    return [
        *measured([decoding], *TIMINGS, "decode_tokens_per_s"),
        *measured([prefill], "prefill_speedup", "prefill_tokens_per_s", "first_token_ms"),
        *measured([row | {"noise": None, "reference": None}], "process_peak_bytes"),
    ]


def _context(model: Model) -> int | None:
    """The model's context length. In a file, that is the number of rows in its table of rotary
    angles or position embeddings."""
    if not has_kv_cache(model):
        return facts_of(model, None).most_tokens
    for node in model.written_graph.all_nodes():
        rows = ops.input_of(node, 1) if node.op_type.startswith("Gather") else None
        place = 0 if rows and rows.name == POSITIONS else _ROTARY_TABLES.get(node.op_type)
        table = None if place is None else ops.input_of(node, place)
        if table and table.shape and table.shape.rank() == 2 and isinstance(table.shape[0], int):
            return table.shape[0]
    return None


def _cache_bytes(model: Any, step: Batch) -> int:
    """The size of the cache, including the step's own token."""
    parts = map(step.named.__getitem__, model.cache_names)
    return sum(it.nbytes + it[:, :, :1].nbytes for it in parts)
