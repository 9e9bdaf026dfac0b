"""What a sweep over runtimes says to ship, from results written by hand."""

import re
from pathlib import Path

import pytest

from pipeline import Result
from pipeline.core.results import Gate, Objection
from pipeline.report.decisions.choice import alike_jobs, choose, contenders
from pipeline.report.store.manifest import Candidate, JobRecord, Manifest, StageRecord
from pipeline.report.store.report import Report
from pipeline.report.views import terminal
from pipeline.report.views.render import write_pages
from tests.report.made_up import in_memory, latency, made, score, timing

BASELINE = "job0_float"
INSTALL = "c is not installed. Run: pip install c"


def job(runtime, *more, decision="ship", **manifest):
    results = {
        "float": made("export_onnx", "float", size=4000, file="model.onnx"),
        "int8": made("quantize", file="model.onnx"),
        "timing": latency(),
    }
    decided = [Candidate(model="int8", decision=decision, reason="its job's reason", file=None)]
    fields = {"overrides": [f"runtime={runtime}", *more], "needs": {"timing": ["float", "int8"]}}
    return in_memory(results, candidates=decided, **fields | manifest)


def comparison(ms, noisy=(), objections=None, fastest=None, **manifest):
    """`ms` are the times of job 0's float and int8 models, then job 1's. Intervals are ±5%."""
    names = [f"job{number}_{model}" for number in (0, 1) for model in ("float", "int8")]
    times, rows = dict(zip(names, ms, strict=True)), []
    for name, own in times.items():
        row = timing(
            name, own, noise="it was busy" if name in noisy else None, runtime="ab"[int(name[3])]
        )
        row["min_ms"] = (fastest or {}).get(name, row["min_ms"])
        row |= dict.fromkeys(("reference", "speedup", "speedup_low", "speedup_high"))
        if name.endswith("int8"):
            row |= {"reference": f"{name[:4]}_float", "speedup": times[f"{name[:4]}_float"] / own}
        ratio = None if name == BASELINE else times[BASELINE] / own
        row |= {"common_reference": ratio and BASELINE, "common_speedup": ratio}
        ends = {"common_speedup_low": 0.95, "common_speedup_high": 1.05}
        rows.append(row | {key: ratio and ratio * factor for key, factor in ends.items()})
    scored = [score(name, reference=BASELINE) for name in names]
    results = {
        name: made("load_model", *(("float", "onnx", 4000) if "float" in name else ()))
        for name in names
    }
    results["scores"] = Result(kind="evaluate", tables={"scores": scored})
    run = in_memory(results | {"timing": latency(*rows)}, **manifest)
    run.results["scores"].objections = {name: [] for name in names[1:]} | (objections or {})
    return run


def sweep(jobs, *comparisons, folder=Path("mine/v0001")):
    records = [JobRecord(number=n, overrides=[], status="ok") for n in range(len(jobs))]
    manifest = Manifest(name="mine", status="ok", jobs=records)
    report = Report(folder, manifest, {}, dict(enumerate(jobs)), dict(enumerate(comparisons)))
    manifest.choices = choose(report)
    return report


def picks(run, second=None):
    (choice,) = sweep([job("a"), second or job("b")], run).manifest.choices
    return [(it.runtime, it.model) for it in choice.ship]


@pytest.mark.parametrize(
    ("ms", "expected"),
    [
        ((8, 4, 6, 2), [("b", "int8")]),
        ((8, 9, 3, 4), [("b", "float")]),
        ((2, 9, 3, 4), [("a", "float")]),
        ((8, 4.3, 6, 4), [("b", "int8"), ("a", "int8")]),  # 1.86 reaches 1.95, and 2 reaches 1.9
        ((8, 4.5, 6, 4), [("b", "int8")]),  # 1.78 reaches 1.87
        ((7.8, 8, 20, 20), [("a", "int8"), ("a", "float")]),
    ],
)
def test_the_fastest_ships_and_the_smallest_leads_a_tie(ms, expected):
    (choice,) = sweep([job("a"), job("b")], comparison(ms)).manifest.choices

    assert picks(comparison(ms)) == expected
    assert choice.picked == "{1} on {0}".format(*expected[0]) and choice.reason.count(".onnx") == 1


@pytest.mark.parametrize(
    ("noisy", "rivals_fastest", "runtimes", "is_marked"),
    [
        ("job1_int8", 2.7, "b", True),  # the winner's fastest call takes 1.8 ms
        (BASELINE, 2.7, "b", True),
        ("job1_int8", 1.85, "ba", True),
        ("job0_int8", 1.0, "ba", True),
        ("job0_int8", 2.7, "b", False),  # a clear loser's noise does not count
        (None, 1.0, "b", False),
    ],
)
def test_a_noisy_winner_must_lead_by_its_fastest_call_too(
    noisy, rivals_fastest, runtimes, is_marked
):
    run = comparison((8, 3, 6, 2), [noisy], fastest={"job0_int8": rivals_fastest})

    (choice,) = sweep([job("a"), job("b")], run).manifest.choices

    assert "".join(it.runtime for it in choice.ship) == runtimes
    assert bool(choice.noise) == is_marked


def test_a_shared_host_is_noise_and_a_failed_comparison_leaves_no_choice():
    shared = StageRecord(kind="latency", status="ok", alone=False)
    failed = StageRecord(kind="evaluate", status="failed", reason="no room")

    run = comparison((8, 4, 6, 2), stages={"timing": shared})
    assert sweep([job("a"), job("b")], run).manifest.choices[0].noise
    assert picks(comparison((8, 4, 6, 2), stages={"scores": failed})) == []
    assert sweep([job("a"), job("b")]).manifest.choices[0].ship == []


def test_only_what_is_fit_to_ship_is_chosen():
    wrong = {"job1_float": [Objection(decision="reject", reason="it departs from the baseline")]}
    small = [Gate(name="max_size_mb", passed=True, message="", limit=0.002, model="int8")]

    assert picks(comparison((8, 4, 6, 2)), job("b", decision="check")) == [("a", "int8")]
    assert picks(comparison((8, 4, 2, 6), objections=wrong)) == [("a", "int8")]
    assert picks(comparison((8, 4, 2, 6)), job("b", gates=small)) == [("a", "int8")]


def test_only_jobs_that_differ_in_nothing_else_are_compared():
    jobs = [job(runtime, f"recipe={recipe}") for runtime in "ab" for recipe in "xy"]

    choices = sweep(jobs).manifest.choices

    assert [(it.settings, it.jobs) for it in choices] == [
        ({"recipe": "x"}, [0, 2]),
        ({"recipe": "y"}, [1, 3]),
    ]
    assert alike_jobs(sweep(jobs[:2])) == []


def with_gaps(folder):
    skipped = StageRecord(kind="latency", status="skipped", reason=INSTALL)
    absent = job("c", stages={"timing": skipped})
    jobs = [job("a"), job("b"), absent, job("d", status="failed", reason="its process crashed")]
    for number, it in enumerate(jobs):
        it.folder = folder / f"jobs/{number}"
    return sweep(jobs, comparison((8, 4, 6, 2)), folder=folder)


def test_every_view_has_one_table_with_a_row_for_each_job(tmp_path, capsys):
    report = with_gaps(tmp_path)

    terminal.show(report)
    write_pages(report)

    rows, (choice,) = contenders(report, 0), report.manifest.choices
    assert [it["status"] for it in rows] == [*["ok"] * 4, "skipped", "failed"]
    assert [it["speedup"] for it in rows[:4]] == [None, 2, None, 3]
    assert [it["common_speedup"] for it in rows[:4]] == [None, 2, 8 / 6, 4]
    assert [it.file for it in choice.ship] == ["jobs/1/stages/int8/model.onnx"]
    screen = capsys.readouterr().out
    for text in (screen, *((tmp_path / it).read_text() for it in ("report.md", "index.html"))):
        assert re.sub("</?(span|small)>", "", text).count("4.00× (3.80-4.20)") == 1
        assert INSTALL in text and "its process crashed" in text and choice.ship[0].file in text
    assert screen.count("decision") == 1
