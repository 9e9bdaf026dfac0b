"""Planted losses get their decision, from `evaluate`'s real figures, and the right next step."""

import math

import pytest
import torch

import pipeline
from pipeline import Finding, Result, evaluate
from pipeline.core.limits import Limits
from pipeline.report.decisions.candidates import decide, featured
from pipeline.report.decisions.gates import judge
from pipeline.report.decisions.next_step import next_step
from pipeline.report.decisions.topics import topics
from pipeline.report.store.manifest import StageRecord
from pipeline.report.views import digest
from pipeline.report.views.summary_table import figure_grid
from tests.networks import Apply
from tests.report.made_up import in_memory, latency, made, placement, score, timing

KINDS = {"float": "load_model", "calib": "calibrate", "qat": "qat", "onnx": "export_onnx"}


def logits(samples):
    """The winner has 10, and its column changes from row to row."""
    torch.manual_seed(0)
    labels = torch.arange(samples) % 10
    return 10 * torch.eye(10)[labels] + torch.randn(samples, 10), labels


def noisy(sqnr_db):
    return lambda x: x * (1 + 10 ** (-sqnr_db / 20))


def wrong_in(count):
    def change(x):
        x[:count] = x[:count].roll(1, 1)
        return x

    return lambda x: change(x.clone())


def run(
    change, samples=400, labelled=True, values=None, output=None, findings=(), task="auto", **more
):
    values, labels = values or logits(samples)
    data = pipeline.load_data(
        (values, labels) if labelled else values, label=1 if labelled else None, batch_size=4096
    )
    wrap = output or (lambda x: x)
    models = {"float": Apply(lambda x: wrap(x.clone())), "onnx": Apply(lambda x: wrap(change(x)))}
    results = {
        "float": made("load_model", "float", size=4000),
        "onnx": made("export_onnx", file="model.onnx"),
        "scores": evaluate(models, data, task=task),
        "checks": Result(kind="checks", findings=list(findings)),
    }
    return in_memory(results | more, needs={"onnx": ["float"], "scores": ["float", "onnx"]})


def decision(report):
    (candidate,) = decide(report)
    return candidate.decision


@pytest.mark.parametrize(
    ("change", "samples", "labelled", "expected"),
    [
        (noisy(20), 400, True, "ship"),
        (wrong_in(2), 400, True, "ship"),
        (wrong_in(8), 400, True, "check"),  # 2 points
        (wrong_in(24), 400, True, "check"),  # 6 points, but perhaps under 5
        (wrong_in(40), 400, True, "reject"),
        (noisy(20), 60, True, "check"),  # 4 points cannot be ruled out
        (noisy(40), 60, True, "ship"),
        (noisy(60), 20, True, "check"),
        (noisy(0), 400, True, "ship"),  # twice the logits give the same answers
        (noisy(0), 400, False, "reject"),
        (noisy(12), 400, False, "check"),
        (noisy(25), 400, False, "ship"),
        (noisy(25), 100, False, "check"),
        (lambda x: x * math.nan, 400, True, "reject"),
    ],
)
def test_the_decision_on_a_classifier(change, samples, labelled, expected):
    assert decision(run(change, samples, labelled)) == expected


def test_always_answering_the_commonest_class_does_not_ship():
    labels = (torch.arange(4000) % 200 == 0).long()
    values = torch.eye(2)[labels], labels

    assert decision(run(lambda x: x * torch.tensor([1.0, 0.0]), values=values)) == "check"


@pytest.mark.parametrize(("sqnr_db", "expected"), [(60, "ship"), (20, "check"), (3, "reject")])
def test_an_output_of_no_task_goes_by_its_error(sqnr_db, expected):
    report = run(noisy(sqnr_db), 32, False, task="none")

    assert decision(report) == expected


def without_class(scores):
    return scores * (torch.arange(scores.shape[1]) != 2)


def test_a_rare_class_that_is_lost_does_not_ship():
    labels = (torch.arange(4000) % 2).index_fill(0, torch.arange(0, 4000, 125), 2)

    assert decision(run(without_class, values=(10 * torch.eye(3)[labels] + 1, labels))) == "check"


def test_labels_that_the_reference_guesses_at_vouch_for_nothing_and_pass_no_gate():
    values, labels = logits(400)
    report = run(torch.zeros_like, values=(values, (labels + 3) % 10))
    assert decision(report) == "reject"

    judge(report, "never", Limits(max_accuracy_drop=0.5))
    assert [(gate.passed, gate.measured) for gate in report.manifest.gates] == [(False, False)]


def test_nan_in_both_models_is_no_agreement():
    report = run(
        torch.clone,
        labelled=False,
        task="classification",
        output=lambda x: x.index_fill(0, torch.arange(200), math.nan),
    )

    assert report.results["scores"].tables["scores"][1]["agreement"] == 0.5
    assert decision(report) == "check"


def test_a_model_that_lacks_an_output_does_not_ship_or_pass():
    whole, part = Apply(lambda x: {"logits": x, "boxes": -x}), Apply(lambda x: {"logits": x})
    report = run(torch.clone, scores=evaluate({"float": whole, "onnx": part}, logits(400)[0]))
    assert decision(report) == "check"

    judge(report, "never", Limits(min_sqnr_db=30))
    assert not report.manifest.gates[0].passed


def test_a_channel_that_became_constant_beside_its_offset_does_not_ship():
    torch.manual_seed(0)
    values = torch.cat([48 + 0.05 * torch.randn(400, 2), 100 + 200 * torch.rand(400, 1)], 1)

    assert decision(run(torch.round, labelled=False, values=(values, None))) == "check"


def test_accuracy_does_not_vouch_for_a_second_output():
    report = run(noisy(0), output=lambda x: {"logits": x, "boxes": x / 1000})

    assert decision(report) == "reject"


def test_a_ruined_channel_is_rejected_and_fails_a_limit_on_sqnr():
    values, labels = logits(400)
    values[:, 0] = values[:, 1] / 1000
    report = run(lambda x: x * (torch.arange(10) > 0), labelled=False, values=(values, labels))
    assert decision(report) == "reject"

    judge(report, "never", Limits(min_sqnr_db=30))
    (gate,) = report.manifest.gates
    assert (gate.passed, gate.found) == (False, pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize(
    ("code", "severity", "model", "expected"),
    [
        ("float16_overflow", "warning", "onnx", "check"),
        ("batch_dependent", "warning", "onnx", "check"),
        ("unsupported_op", "error", "onnx", "check"),
        ("unsupported_op", "info", "onnx", "ship"),
        ("nonfinite", "error", "another", "ship"),
        ("slower", "warning", "onnx", "ship"),
    ],
)
def test_findings_that_stand_in_the_way(code, severity, model, expected):
    finding = Finding(code=code, severity=severity, model=model, message="")

    assert decision(run(noisy(40), findings=[finding])) == expected


def test_scores_on_samples_that_it_was_fitted_to_do_not_count():
    report = run(noisy(40))
    seen = Finding(code="data_overlap", severity="warning", model="onnx", message="")
    report.results["scores"].findings.append(seen)
    assert decision(report) == "check"

    report.results["held_out"] = run(noisy(40)).results["scores"]
    assert decision(report) == "ship"


@pytest.mark.parametrize(("ms", "noise", "expected"), [(2, None, "ship"), (2, "busy", "check")])
def test_a_model_that_is_no_smaller_must_be_shown_to_be_faster(ms, noise, expected):
    timed = latency(timing("float_onnx", 4), timing("onnx", ms, 4, noise=noise))

    assert decision(run(noisy(40), onnx=made("export_onnx", size=4000), timing=timed)) == expected


def test_a_speed_up_is_headlined_only_where_it_was_shown():
    wide = timing("onnx", 1, 3.1, speedup_low=0.99, speedup_high=3.1)

    assert "3.10×" not in digest.verdict(run(noisy(40), timing=latency(wide))).text
    assert "3.10×" in digest.verdict(run(noisy(40), timing=latency(timing("onnx", 1, 3.1)))).text


def test_a_model_that_nothing_scored_is_to_be_checked():
    report = run(noisy(40))
    del report.results["scores"]

    (candidate,) = decide(report)
    assert (candidate.decision, candidate.file) == ("check", "stages/onnx/model.onnx")
    assert digest.verdict(report).level == "attention"


def test_a_failed_stage_leaves_the_model_unchecked():
    report = run(noisy(40))
    report.manifest.stages["ranges"] = StageRecord(kind="check_quantizers", status="failed")
    report.manifest.needs["ranges"] = ["onnx"]

    assert decision(report) == "check"


def test_each_loaded_file_gets_its_own_decision_and_the_limits():
    changes = {"good": noisy(40), "half": noisy(25), "bad": wrong_in(100)}
    data = pipeline.load_data(logits(400), label=1, batch_size=400)
    scored = evaluate({n: Apply(it) for n, it in {"float": torch.clone, **changes}.items()}, data)
    results = {
        "float": made("load_model", "float", size=4000),
        "good": made("load_model"),
        "half": made("load_model", "float", size=2000, half_precision=True),
        "bad": made("load_model"),
        "scores": scored,
    }
    report = in_memory(results, inputs={name: {"given_path": f"{name}.onnx"} for name in changes})

    assert [(it.model, it.decision, it.file) for it in decide(report)] == [
        ("good", "ship", "good.onnx"),
        ("half", "ship", "half.onnx"),
        ("bad", "reject", "bad.onnx"),
    ]
    assert featured(report) == "half"
    judge(report, "never", Limits(min_sqnr_db=30))
    assert [it.decision for it in decide(report)] == ["ship", "reject", "reject"]


def path(calib=40.6, qat=28.2, onnx=28.2, **more):
    """Float, calibrated, fine-tuned and exported, with the output's SQNR after each."""
    results = {
        "float": made("load_model", "float", "eager", 4000),
        "calib": made("calibrate", "fake_quantized", "graph"),
        "qat": made("qat", "fake_quantized", "graph"),
        "onnx": made("export_onnx"),
    }
    rows = [
        score(name, sqnr_db=db) for name, db in zip(KINDS, (None, calib, qat, onnx), strict=True)
    ]
    remedies = [
        Finding(code=code, severity="warning", model=model, layer="fc", message="", advice=advice)
        for code, model, advice in [
            ("sensitive_layer", "calib", "OVERRIDE"),
            ("runtime_mismatch", "onnx", "SEVEN BITS"),
            ("cpu_fallback", "onnx", "REPLACE"),
        ]
    ]
    results["scores"] = Result(kind="evaluate", tables={"scores": rows}, findings=remedies)
    needs = {"calib": ["float"], "qat": ["calib"], "onnx": ["qat"], "scores": list(KINDS)}
    return in_memory(results | more, needs=needs)


def test_a_simulation_is_a_candidate_only_without_its_real_form_and_never_ships():
    assert [it.model for it in decide(path())] == ["onnx"]
    simulated = run(noisy(40), onnx=made("convert", form="graph"))
    assert decision(simulated) == "check"


@pytest.mark.parametrize(("bits", "expected"), [(8, ["tuned"]), (4, ["calib", "tuned"])])
def test_the_recipe_that_tune_started_from_is_no_candidate_beside_it(bits, expected):
    results = {"float": made("load_model", "float"), "calib": made("quantize", recipe={"b": bits})}
    results["tuned"] = made("tune")
    results["tuned"].tables["trials"] = [
        {"model": "tuned", "recipe": {"b": 8, "calibration_share": 0.5}}
    ]
    report = in_memory(results, needs={"calib": ["float"], "tuned": ["float"]})

    assert [it.model for it in decide(report)] == expected


@pytest.mark.parametrize(
    ("report", "limit", "step"),
    [
        (path(), {"min_sqnr_db": 35}, "++stages.qat.steps=0"),
        (path(20, 19.5, 19.5), {"min_sqnr_db": 35}, "OVERRIDE"),
        (path(40, 39, 15), {"min_sqnr_db": 35}, "SEVEN BITS"),
        (path(split=placement(2)), {"max_partitions": 1}, "REPLACE"),
        (path(), {"min_speedup": 1}, "min_speedup"),
    ],
)
def test_the_next_step_is_for_the_stage_that_lost_it(report, limit, step):
    judge(report, "never", Limits(**limit))

    said = str(next_step(report, topics(report)))
    remedies = ("++stages.qat.steps=0", "OVERRIDE", "SEVEN BITS", "REPLACE", "min_speedup")
    assert [remedy for remedy in remedies if remedy in said] == [step]


@pytest.mark.parametrize(
    ("cause", "gain_db", "step"),
    [
        ("activation_rounding", 0.6, "+experiment=tune"),
        ("activation_rounding", 8.0, "OVERRIDE"),
        ("outlier_channel", 0.6, "OVERRIDE"),
        ("activation_rounding", None, "OVERRIDE"),
    ],
)
def test_an_override_that_gains_little_alone_is_not_the_next_step(cause, gain_db, step):
    advice = [{"model": "calib", "layer": "fc", "cause": cause, "gain_db": gain_db}]
    report = path(20, 20, 20, blame=Result(kind="sensitivity", tables={"advice": advice}))
    judge(report, "never", Limits(min_sqnr_db=30))

    assert step in str(next_step(report, topics(report)))


def test_the_goal_that_is_advised_for_tune_is_one_that_the_task_measures():
    tuned = made("tune")
    tuned.measurements = pipeline.measured([{"model": "onnx", "size_bytes": 1000}], "size_bytes")

    report = run(noisy(20), 32, False, task="none", onnx=tuned)

    assert "stages.onnx.min_sqnr_db=30" in str(next_step(report, topics(report)))


def test_simulations_follow_the_candidate_in_the_table_and_are_labelled():
    grid = figure_grid(path())

    assert [it[:2] for it in grid.rows] == [
        ["float", ""],
        ["onnx", ""],
        ["calib", "simulation"],
        ["qat", "simulation"],
    ]
