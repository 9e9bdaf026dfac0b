"""`fail_on` and `limits`, on results written by hand."""

import pytest

from pipeline import Finding, InputError, Measurement, Result, measured
from pipeline.cli.compose import Sources, compose_experiments
from pipeline.core.limits import Limits
from pipeline.core.results import Gate
from pipeline.dag.check import ConfigError, check
from pipeline.report.decisions.figures import model_to_ship
from pipeline.report.decisions.gates import judge
from pipeline.report.store import files as store
from pipeline.report.store.manifest import StageRecord
from pipeline.report.views.digest import verdict
from pipeline.report.writing.writer import RunWriter
from tests.report.made_up import (
    FORMAT_1,
    in_memory,
    latency,
    made,
    placement,
    score,
    scores,
    timing,
    timings,
    with_boxes,
)


def gate(report, **limits):
    report = in_memory(report) if isinstance(report, dict) else report
    judge(report, "never", Limits(**limits))
    record, *goals = report.manifest.gates
    assert len(report.manifest.failed_gates) == sum(not it.passed for it in (record, *goals))
    return record


def usual():
    return {"scores": scores(), "timing": timings(), "split": placement(2)}


@pytest.mark.parametrize(
    ("name", "found", "broken"),
    [
        ("max_accuracy_drop", 0.01, 0.0099),  # 0.91 - 0.9 is 0.010000000000000009
        ("min_agreement", 0.98, 0.981),
        ("min_sqnr_db", 30.0, 30.01),
        ("min_speedup", 1.9, 1.91),
        ("max_partitions", 2, 1),
    ],
)
def test_a_figure_at_its_limit_passes_and_one_beyond_fails(name, found, broken):
    met, missed = gate(usual(), **{name: found}), gate(usual(), **{name: broken})

    assert (met.passed, missed.passed) == (True, False)
    assert (missed.name, missed.model, missed.limit) == (name, "onnx", broken)
    assert missed.found == pytest.approx(found)
    assert f" {found:g}" in missed.message and f" {broken:g}" in missed.message


def test_a_limit_in_points_on_any_share_does_not_pass():
    shared = {"model": "onnx", "reference": "float", "about": "quality", "unit": "fraction"}
    f1 = Measurement(name="f1", value=0.5, drop=0.4, **shared)
    results = {"scores": Result(kind="evaluate", measurements=[f1])}

    in_points = gate(results, max_drop={"f1": 2})

    assert (in_points.passed, in_points.measured) == (False, False)
    assert "0.02" in in_points.message and gate(results, max_drop={"f1": 0.4}).passed


def test_a_failure_shows_a_limit_that_would_have_passed():
    results = {"scores": scores(sqnr_db=29.99996, accuracy=0.91 - 0.012341)}
    report = in_memory(results)

    judge(report, "never", Limits(min_sqnr_db=30, max_accuracy_drop=0.01))

    drop, sqnr = report.manifest.failed_gates
    assert drop.startswith("max_accuracy_drop=0.01: ") and drop.endswith(" 0.01235")
    assert sqnr.startswith("min_sqnr_db=30: ") and " 29.99 dB" in sqnr
    assert gate(results, min_sqnr_db=29.99).passed
    assert gate(results, max_accuracy_drop=0.01235).passed
    assert " 29.9999 dB" in gate(results, min_sqnr_db=29.9999).message


@pytest.mark.parametrize(
    ("state", "passed", "measured"),
    [("identical", True, True), ("nonfinite", False, True), ("zero_reference", False, False)],
)
def test_an_sqnr_without_a_number(state, passed, measured):
    record = gate({"scores": scores(sqnr_db=None, state=state)}, min_sqnr_db=200)

    assert (record.passed, record.found, record.measured) == (passed, None, measured)


def test_the_finite_part_of_an_output_with_nan_passes_nothing():
    assert not gate({"scores": scores(sqnr_db=50.0, state="nonfinite")}, min_sqnr_db=20).passed


@pytest.mark.parametrize(
    ("results", "limits", "words"),
    [
        ({}, {"min_sqnr_db": 1}, "`evaluate`"),
        ({"scores": scores()}, {"min_speedup": 0.1}, "no `latency` stage lists it"),
        ({"scores": scores()}, {"max_partitions": 9}, "no `deploy_device` stage lists it"),
        ({"scores": scores()}, {"min_sqnr_db": 1, "model": "float"}, "it is the reference"),
        (
            {"scores": scores(accuracy=None, reason="accuracy: the data has no labels")},
            {"max_accuracy_drop": 1},
            "the data has no labels",
        ),
        ({"timing": timings(simulated=True)}, {"min_speedup": 0.1}, "only simulates"),
        ({"timing": latency(timing("onnx", 1.0))}, {"min_speedup": 0.1}, "listed before it"),
        (
            {"t": latency(timing("float_onnx", 9.0, simulated=True), timing("onnx", 1.0, 9.0))},
            {"min_speedup": 0.1},
            "no float or integer model",
        ),
    ],
)
def test_a_limit_on_what_was_not_measured_fails_with_the_reason(results, limits, words):
    record = gate(results, **limits)

    assert (record.passed, record.found) == (False, None)
    assert "not measured" in record.message and words in record.message


def test_every_timing_and_every_target_must_meet_the_limit():
    results = usual() | {
        "large": latency(timing("onnx", 4.0, 5.0, batch_size=64)),
        "other": placement(3, "npu"),
    }

    speed = gate(results, min_speedup=1.5)

    assert (speed.passed, speed.found, "batch 64" in speed.message) == (False, 1.1875, True)
    assert gate(results, min_speedup=1.1875).passed
    assert "3 partitions on npu" in gate(results, max_partitions=2).message


def test_a_timing_that_is_missing_fails_though_the_others_pass():
    lost = [{"model": "onnx", "reason": "out of memory"}]
    partly = {"timing": latency(*timings().tables["timings"], not_timed=lost)}
    absent = StageRecord(kind="latency", status="skipped", reason="cuda is not available")
    skipped = in_memory(usual(), stages={"gpu": absent}, needs={"gpu": ["float_onnx", "onnx"]})

    assert "out of memory" in gate(partly, min_speedup=1).message
    record = gate(skipped, min_speedup=1)
    assert (record.passed, record.measured) == (False, False)
    assert "gpu" in record.message and absent.reason in record.message


def test_the_lower_end_of_a_speed_ups_interval_decides():
    results = {"timing": timings(4.0, margin=0.03)}

    assert (gate(results, min_speedup=0.98).passed, gate(results, min_speedup=0.97).passed) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    "report",
    [
        {"timing": timings(noise="it was busy")},
        {"timing": latency(timing("float_onnx", 4.0, noise="busy"), timing("onnx", 2.0, 4.0))},
        {"timing": latency(timing("onnx", 2.0, 4.0, speedup_low=None, speedup_high=None))},
        in_memory(
            usual(), stages={"timing": StageRecord(kind="latency", status="ok", alone=False)}
        ),
    ],
)
def test_a_timing_that_cannot_be_trusted_fails(report):
    record = gate(report, min_speedup=1)

    assert (record.passed, record.found, record.measured) == (False, None, False)


@pytest.mark.parametrize("met", [True, False])
def test_a_goal_of_tuning_is_a_gate(met):
    goal = Gate(name="min_sqnr_db", passed=met, message="", model="tuned", limit=60, found=36)
    report = in_memory({"tuned": Result(kind="tune", gates=[goal])})

    judge(report, "never", None)

    (record,) = report.manifest.gates
    assert (record.name, record.passed, record.limit, record.found) == (
        "tuned.min_sqnr_db",
        met,
        60,
        36,
    )
    assert len(report.manifest.failed_gates) == (not met)


def test_a_model_with_nothing_on_the_accelerator_does_not_pass_for_its_few_partitions():
    record = gate({"split": placement(0)}, max_partitions=1)

    assert (record.passed, record.measured, record.found) == (False, True, None)
    assert "bpu" in record.message


def test_the_model_is_the_last_that_is_scored_unless_one_is_named():
    results = {"scores": scores(score("calib", sqnr_db=10.0)), "timing": timings()}

    assert gate(results, min_sqnr_db=20).passed
    assert gate(results, min_sqnr_db=20, model="calib").found == 10


def test_a_model_that_could_not_be_timed_is_not_replaced_by_the_one_before():
    results = {"timing": latency(timing("float_onnx", 4.0), timing("half", 1.0, 4.0))}
    samples = StageRecord(kind="load_data", status="ok")
    needs = {"timing": ["float_onnx", "half", "onnx", "samples"]}

    record = gate(in_memory(results, needs=needs, stages={"samples": samples}), min_speedup=2)

    assert (record.model, record.passed) == ("onnx", False)


def test_a_tuned_model_is_held_to_what_tune_measured():
    report = store.read_report(FORMAT_1)
    for stage in ("scores", "timing"):
        del report.results[stage], report.manifest.stages[stage]

    assert model_to_ship(report) == "tuned"
    assert gate(report, min_sqnr_db=46).found == pytest.approx(46.6, abs=0.05)
    assert gate(report, min_speedup=1).found == report.results["tuned"].summary["speedup_low"]
    assert "against float ONNX (" in gate(report, min_speedup=1).message  # not the stage `float`
    assert gate(report, max_accuracy_drop=0).passed
    assert gate(report, max_partitions=1).found == 2


def test_every_row_that_an_analysis_measured_must_meet_the_limit():
    rows = [{"model": "onnx", "peak": it} for it in (1.0, 9.0, 2.0)]
    results = {"own": Result(kind="own", measurements=measured(rows, "peak"))}

    assert gate(results, max={"peak": 5}).found == 9
    assert gate(results, max={"peek": 50}).measured is False


def test_the_size_on_disk_is_limited_in_millions_of_bytes():
    results = {"onnx": made("export_onnx", size=2_500_000), "scores": scores()}

    assert [gate(results, max_size_mb=it).passed for it in (2.5, 2.49)] == [True, False]


def test_a_cached_stage_counts_as_one_that_ran():
    cached = {"timing": StageRecord(kind="latency", status="cached")}

    assert gate(in_memory(usual(), stages=cached), min_speedup=1.9).passed


def test_the_manifest_stores_passed_gates_too(tmp_path):
    warning = Finding(code="slower", severity="warning", message="slow")
    writer = RunWriter(tmp_path, "mine", {}, [])
    for stage, result in {
        "scores": scores(),
        "own": Result(kind="own", findings=[warning]),
    }.items():
        writer.add_result(stage, result, {})
        writer.add_stage(stage, StageRecord(kind=result.kind, status="ok"))

    writer.finish("error", limits=Limits(min_sqnr_db=31))

    manifest = store.read_manifest(tmp_path)
    assert [(it.name, it.passed) for it in manifest.gates] == [
        ("fail_on", True),
        ("min_sqnr_db", False),
    ]
    assert manifest.status == "ok"
    assert [it.partition(":")[0] for it in manifest.failed_gates] == ["min_sqnr_db=31"]


def test_every_way_to_write_a_limit_on_the_command_line():
    overrides = [
        "limits={max_partitions:2,model:float}",
        "limits.min_sqnr_db=30",
        "+limits.min_speedup=1.5",
        "++limits.min_agreement=0.99",
        "++limits.max_drop.f1=0.01",
        "limits.min={miou:0.5}",
    ]

    (experiment,) = compose_experiments(Sources(), ["+experiment=check", *overrides], False)

    assert experiment.settings.limits == Limits(
        model="float",
        min_sqnr_db=30,
        min_speedup=1.5,
        min_agreement=0.99,
        max_partitions=2,
        max_drop={"f1": 0.01},
        min={"miou": 0.5},
    )


@pytest.mark.slow
def test_a_misspelt_limit_on_the_command_line_is_refused():
    with pytest.raises(InputError, match="Did you mean 'min_sqnr_db'"):
        compose_experiments(Sources(), ["+experiment=check", "limits.min_sqnr=30"], False)


def config(**root):
    stages = {
        "net": {"kind": "load_model", "factory": "torch.nn.Identity"},
        "samples": {"kind": "load_data", "factory": "torch.ones"},
    }
    return {"name": "mine", "stages": stages, **root}


@pytest.mark.parametrize("limits", [None, {}, {"min_sqnr_db": None}])
def test_no_limits_make_no_gates(limits):
    report = in_memory({})

    judge(report, "never", check(config(limits=limits)).settings.limits)

    assert (report.manifest.gates, report.manifest.failed_gates) == ([], [])


@pytest.mark.parametrize(
    ("root", "words"),
    [
        ({"limits": {"max_partition": 1}}, "Did you mean 'max_partitions'"),
        ({"limits": {"model": "nett"}}, "Did you mean 'net'"),
        ({"limits": {"model": "samples"}}, "which no stage makes"),
        ({"limits": {"min_agreement": 99}}, "for 99% write 0.99"),
        ({"limits": {"min_sqnr_db": float("nan")}}, "finite"),
        ({"limits": {"min_speedup": True}}, "limits.min_speedup"),
        ({"limits": {"max_partitions": 1.5}}, "limits.max_partitions"),
        ({"junit": str(FORMAT_1)}, "is a folder"),
        ({"junit": str(FORMAT_1 / "config.yaml" / "junit.xml")}, "is not a folder"),
    ],
)
def test_a_bad_setting_is_refused_before_any_work(root, words):
    with pytest.raises(ConfigError, match=words):
        check(config(**root))


@pytest.mark.parametrize(
    ("boxes", "passed", "found"),
    [
        ((17.5,), False, 17.5),
        ((None, "nonfinite"), False, None),
        ((50.0,), True, 30),
        ((None, "identical"), True, 30),
        ((None, "zero_reference"), True, 30),
    ],
)
def test_the_worst_output_decides_the_sqnr_and_is_in_the_verdict(boxes, passed, found):
    report = in_memory({"scores": with_boxes(*boxes)})

    record = gate(report, min_sqnr_db=25)

    assert (record.passed, record.found, record.measured) == (passed, found, True)
    assert ("boxes" in verdict(report).detail) != passed


def test_the_model_that_the_limits_name_is_the_one_that_the_report_describes():
    report = in_memory({"scores": scores(score("tuned", sqnr_db=45.0))})

    assert gate(report, model="tuned", min_sqnr_db=40).passed
    assert verdict(report).detail.startswith("tuned:")
    assert not gate(report, min_sqnr_db=40).passed


def test_a_users_stage_that_returns_an_evaluation_is_gated():
    own = {"scores": StageRecord(kind="mine.score", status="ok")}

    assert gate(in_memory({"scores": scores()}, stages=own), min_sqnr_db=25).found == 30
