"""What the ranking costs, how near it is to measuring every layer, and whether it finds a fault."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from scipy.stats import spearmanr
from subjects import BLOCKS, Subject, distilbert, head, keep_quiet, resnet18, with_outlier_channel

import pipeline
from pipeline.core.results import Result
from pipeline.quantize.onnx_export import to_onnx

RANKING_ALONE: dict[str, Any] = {"advise": False, "worst_samples": 0}
REPEATS = 3


def cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


@torch.no_grad()
def float_pass(subject: Subject) -> None:
    for batch in subject.search:
        subject.network(*batch.inputs)


def in_float_passes(subject: Subject, work: Callable[[], Result]) -> tuple[float, Result]:
    """Against the passes just before and after it, since the machine's pace drifts."""
    passes = [cpu_seconds(partial(float_pass, subject))[0] for _ in range(2)]
    seconds, result = cpu_seconds(work)
    passes += [cpu_seconds(partial(float_pass, subject))[0] for _ in range(2)]
    return seconds / statistics.median(passes), result


def figures(result: Result, parts: tuple[str, ...]) -> dict[tuple[str, int, str], float]:
    rows = (row for row in result.tables["layers"] if row["part"] in parts)
    return {(r["layer"], r["call"], r["part"]): r["sqnr_db"] for r in rows if r["sqnr_db"]}


def agreement(estimated: Result, exact: Result) -> str:
    texts = []
    for label, parts in (("layers", ("both",)), ("their parts", ("weights", "activations"))):
        found, truth = figures(estimated, parts), figures(exact, parts)
        rho = spearmanr([found[key] for key in truth], list(truth.values()))[0]
        texts.append(f"Spearman {rho:.3f} over {len(truth)} {label}")
    first, second = (set(list(figures(each, ("both",)))[:5]) for each in (estimated, exact))
    return f"{', '.join(texts)}; {len(first & second)} of the true top five"


def deviation(few: Result, of_all: Result) -> str:
    found, truth = figures(few, ("both",)), figures(of_all, ("both",))
    gaps = [abs(found[key] - truth[key]) for key in truth]
    return f"top five within {max(gaps[:5]):.1f} dB, median layer {statistics.median(gaps):.1f}"


def show_costs(subject: Subject) -> None:
    calibrated = subject.calibrated()

    def run(model: Any = calibrated, **options: Any) -> tuple[float, Result]:
        work = partial(pipeline.sensitivity, [subject.network, model], subject.search, **options)
        return in_float_passes(subject, work)

    runs = [run(**RANKING_ALONE) for _ in range(REPEATS)]
    costs = sorted(cost for cost, _ in runs)
    print(f"{subject.name}, in float passes")
    print(f"  ranking: {statistics.median(costs):.1f} ({costs[0]:.1f} to {costs[-1]:.1f})")
    cost, advised = run(calibration=subject.calibration)
    print(f"  with advice and worst samples: {cost:.1f}")
    for row in advised.tables["advice"]:
        print(f"    {row['layer']}: {row['cause']}, {row['override_text']}, {row['gain_db']}")
    cost, few = run(calibration=subject.calibration, max_samples="auto")
    print(f"  the same with max_samples=auto: {cost:.1f}; {deviation(few, advised)}")
    cost, exact = run(method="exact", **RANKING_ALONE)
    print(f"  exact: {cost:.1f}; {agreement(runs[0][1], exact)}", flush=True)
    cost, of_file = run(to_onnx(calibrated, subject.calibration), **RANKING_ALONE)
    print(f"  ranking the ONNX file: {cost:.1f}; {agreement(of_file, exact)}", flush=True)


def show_planted_faults() -> None:
    healthy = resnet18()
    few = head(healthy.held_out, 16)
    for path in BLOCKS:
        subject = with_outlier_channel(healthy, path)
        models = [subject.network, subject.calibrated()]
        result = pipeline.sensitivity(models, few, calibration=subject.calibration)
        first, advice = result.tables["layers"][0], result.tables["advice"][0]
        alarms = [f.layer for f in result.findings if f.severity != "info"]
        print(
            f"{subject.name}: first is {first['layer']} ({first['part']}), "
            f"{first['sqnr_db']:.1f} dB; {advice['cause']}; {advice['override_text']} gains "
            f"{advice['gain_db']:.1f} dB; alarms at {alarms}",
            flush=True,
        )


PARTS: dict[str, Callable[[], None]] = {
    "resnet18": lambda: show_costs(resnet18()),
    "distilbert": lambda: show_costs(distilbert()),
    "planted": show_planted_faults,
}

if __name__ == "__main__":
    keep_quiet()
    torch.set_num_threads(1)  # a waiting thread spins, and would count as CPU time
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
