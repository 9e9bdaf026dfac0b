"""Findings become topics, and topics become an answer."""

import re
from pathlib import Path

import pytest

from pipeline import Finding, Result
from pipeline.report import digest
from pipeline.report.decision import decide
from pipeline.report.gates import Limits, judge
from pipeline.report.manifest import GateRecord, StageRecord
from pipeline.report.topics import TITLES, topics
from tests.report.made_up import in_memory, placement, scores

LIMIT = GateRecord(name="min_sqnr_db", passed=True, message="30 dB")


def found(code, layer=None, severity="warning", model="onnx", advice="", message=None):
    fields = {"layer": layer, "model": model, "advice": advice}
    return Finding(code=code, severity=severity, message=message or f"{code} at {layer}", **fields)


def report(*findings, scored=True, **manifest):
    results = {"checks": Result(kind="checks", findings=list(findings))}
    return in_memory(results | ({"scores": scores()} if scored else {}), **manifest)


def outline(*findings, **manifest):
    return [(t.code, len(t.items), len(t.related)) for t in topics(report(*findings, **manifest))]


def test_every_code_of_the_manual_has_a_title():
    manual = (Path(__file__).parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")
    findings = manual.partition("## Findings")[2].partition("\n## ")[0]

    assert dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", findings, re.M)) == TITLES


def test_severity_comes_first_and_then_what_matters_most():
    listed = [found("unfused", severity="info"), found("slower"), found("accuracy_drop")]
    listed += [found("data_overlap"), found("timing_failed", severity="error")]

    assert [code for code, *_ in outline(*listed)] == [
        "timing_failed",
        "data_overlap",
        "accuracy_drop",
        "slower",
        "unfused",
    ]


def test_many_rows_with_one_remedy_are_one_topic_and_another_remedy_is_another():
    many = [found("float_fallback", f"fc{n}", advice=f"Give 'fc{n}' 8 bits") for n in range(40)]

    assert outline(*many, found("float_fallback", "conv", advice="Quantize its output")) == [
        ("float_fallback", 40, 0),
        ("float_fallback", 1, 0),
    ]


def test_layers_leave_the_accelerator_in_one_topic_for_each_reason():
    def off(layer, reason):
        return found("cpu_fallback", layer, message=f"{layer} leaves (an estimate): {reason}")

    listed = (
        off("a", "Erf is lacking"),
        off("b", "the kernel is too wide"),
        off("c", "Erf is lacking"),
    )

    assert outline(*listed) == [("cpu_fallback", 2, 0), ("cpu_fallback", 1, 0)]


@pytest.mark.parametrize(
    ("figures", "needs", "expected"),
    [
        ((14, 14), {}, [("14", "calib, onnx")]),
        ((14, 13), {"onnx": ["calib"]}, [("14", "calib; also onnx, with other figures")]),
        ((14, -5), {}, [("-5", "onnx"), ("14", "calib")]),  # the model to ship comes first
    ],
)
def test_a_figure_is_never_given_to_another_model(figures, needs, expected):
    own = zip(("calib", "onnx"), figures, strict=True)
    listed = (found("divergence", "fc", model=model, message=str(db)) for model, db in own)

    (topic,) = topics(report(*listed, needs=needs))

    assert [(item.finding.message, item.where) for item in topic.items] == expected


@pytest.mark.parametrize(
    ("layer", "needs", "expected"),
    [
        ("fc", {"int8": ["calib"], "onnx": ["int8"]}, [("sensitive_layer", 1, 1)]),
        ("fc", {}, [("sensitive_layer", 1, 0), ("divergence", 1, 0)]),
        ("conv", {"onnx": ["calib"]}, [("sensitive_layer", 1, 0), ("divergence", 1, 0)]),
    ],
)
def test_a_symptom_goes_under_its_cause_at_the_same_layer_of_a_related_model(
    layer, needs, expected
):
    listed = found("divergence", layer), found("sensitive_layer", "fc", model="calib")

    assert outline(*listed, needs=needs) == expected


def test_an_error_is_never_hidden_under_a_warning():
    listed = found("clipping", "fc", "error"), found("sensitive_layer", "fc")

    assert outline(*listed) == [("clipping", 1, 0), ("sensitive_layer", 1, 0)]


FAILED = {"late": StageRecord(kind="latency", status="failed", reason="no room")}


@pytest.mark.parametrize(
    ("made", "ship", "action"),
    [
        (report(gates=[LIMIT]), "Yes, by your limits.", "Nothing"),
        (report(), "Nothing speaks against it, if the figures of onnx", "set limits"),
        (report(scored=False), "Unknown: no evaluate", "+experiment=compare"),
        (report(found("device_absent"), scored=False), "Unknown: no evaluate", "with that device"),
        (
            report(found("clipping", "relu", advice="Widen", message="conv + bn + relu clips")),
            "Not before you",
            "(conv of onnx)",
        ),
        (report(gates=[LIMIT], status="interrupted"), "Unknown: figures", "Run the command again"),
        (report(gates=[LIMIT], stages=FAILED), "Unknown: figures", "run.log"),
        (report(failed_gates=["min_sqnr_db"]), "No: it fails a gate", "+experiment=tune"),
        (report(found("nonfinite", "fc", "error"), gates=[LIMIT]), "No: an error", "at fc"),
        (report(found("slower"), gates=[LIMIT]), "It meets your limits, but", "slower"),
        (
            report(found("slower", advice="Wait"), found("clipping", "fc", advice="Widen it")),
            "Not before you",
            "Values are clipped (fc of onnx). Widen it",
        ),
    ],
)
def test_it_says_yes_only_to_a_whole_run_that_meets_the_users_limits(made, ship, action):
    decision = decide(made, digest.verdict(made), topics(made))

    assert decision.ship.startswith(ship)
    assert action in decision.action


@pytest.mark.parametrize(
    ("goals_met", "about", "action"),
    [(True, "calib", "Replace it"), (False, "calib", "Equalise"), (True, "onnx", "Equalise")],
)
def test_what_tuning_has_mended_is_not_the_next_step(goals_met, about, action):
    blamed = found("sensitive_layer", "fc", model=about, advice="Equalise")
    made = report(blamed, found("cpu_fallback", "erf", advice="Replace it"))
    made.results["onnx"] = Result(kind="tune", summary={"goals_met": goals_met})

    said = decide(made, digest.verdict(made), topics(made)).action
    assert action in said and ("untuned" in said) == (action == "Replace it")


@pytest.mark.parametrize(
    ("about", "ship"),
    [
        ("calib", "It meets the goals of tuning."),
        ("onnx", "It meets the goals of tuning, but look"),
    ],
)
def test_only_findings_that_tuning_has_left_hold_the_tuned_model_back(about, ship):
    made = report(found("sensitive_layer", "fc", model=about, advice="Equalise"))
    made.results["onnx"] = Result(kind="tune", summary={"goals_met": True})

    assert decide(made, digest.verdict(made), topics(made)).ship.startswith(ship)


@pytest.mark.parametrize(
    ("cause", "gain_db", "action"),
    [
        ("activation_rounding", 0.6, "+experiment=tune"),
        ("activation_rounding", 8.0, "Give it 16 bits"),
        ("outlier_channel", 0.6, "Give it 16 bits"),
        ("activation_rounding", None, "Give it 16 bits"),
    ],
)
def test_an_override_that_gains_little_alone_is_not_the_next_step(cause, gain_db, action):
    made = report(found("sensitive_layer", "fc", model="calib", advice="Give it 16 bits"))
    advice = [{"model": "calib", "layer": "fc", "cause": cause, "gain_db": gain_db}]
    made.results["blame"] = Result(kind="sensitivity", tables={"advice": advice})

    assert action in decide(made, digest.verdict(made), topics(made)).action


@pytest.mark.parametrize(
    ("limit", "action"),
    [
        ({"min_sqnr_db": 50}, "Widen it"),
        ({"max_partitions": 1}, "Replace it"),
        ({"min_speedup": 1}, "Have the figure of min_speedup measured"),
    ],
)
def test_the_next_step_is_one_that_can_clear_the_failed_gate(limit, action):
    off = found("cpu_fallback", "erf", advice="Replace it")
    made = report(off, found("sensitive_layer", "fc", "info", advice="Widen it"))
    made.results["split"] = placement(2)
    judge(made, "never", Limits(**limit))

    assert action in decide(made, digest.verdict(made), topics(made)).action


def test_an_accuracy_that_the_reference_lacks_is_given_without_a_change():
    made = report()
    made.results["scores"].tables["scores"][0]["accuracy"] = None

    assert digest.verdict(made).detail.startswith("onnx: 90.0% accuracy, output SQNR 30.0 dB")
