"""Findings become topics."""

import re
from pathlib import Path

import pytest

from pipeline import Finding, Result
from pipeline.report.decisions.topics import TITLES, topics
from pipeline.report.views import digest
from tests.report.made_up import in_memory, scores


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


def test_an_accuracy_that_the_reference_lacks_is_given_without_a_change():
    result = scores()
    result.tables["scores"][0]["accuracy"] = None

    detail = digest.verdict(in_memory({"scores": result})).detail

    assert "90.0% accuracy" in detail and "points" not in detail
