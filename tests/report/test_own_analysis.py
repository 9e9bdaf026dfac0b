"""An analysis and a metric from outside the package get the page, the gates, `diff` and trends."""

import json
import re

import pytest
import torch

import pipeline
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.report.__main__ import main
from pipeline.report.decisions.candidates import decide
from pipeline.report.index.page import write_index
from pipeline.report.store.files import read_report
from pipeline.report.store.versions import claim_version
from pipeline.report.views.page.layer_table import column_groups
from pipeline.report.views.page.layers import joined_layers
from tests.report.made_up import in_memory, made

pytestmark = pytest.mark.slow
HERE = __name__


class Scaled(torch.nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor


class Changing(Scaled):
    """The same factory in both versions, as after an edit of its code."""


def samples():
    """Every input is 1 or 3, and is its own label."""
    values = torch.tensor([[1.0], [3.0]]).repeat(20, 1)
    return [(values, values.clone())]


def peak(models, data):
    rows = [
        {"model": name, "peak": max(model.run(batch)[""].max() for batch in data)}
        for name, model in models.items()
    ]
    layers = [row | {"layer": "scale", "call": 0} for row in rows]
    finding = pipeline.Finding(code="high", severity="warning", layer="scale", message="it is high")
    measurements = pipeline.measured([*rows, *layers], "peak", unit="V", higher_is_better=False)
    return pipeline.Result(kind="peak", measurements=measurements, findings=[finding])


def mean_error(outputs, targets):
    return float((outputs - targets).abs().mean())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two versions: the second model scales by 1.5, and then by 2."""
    root = tmp_path_factory.mktemp("outputs")
    for factor in (1.5, 2.0):
        Changing.factor = factor
        models = {
            name: {"kind": "load_model", "factory": f"{HERE}.{it}"}
            for name, it in (("float", "Scaled"), ("net", "Changing"))
        }
        both = {"models": ["float", "net"], "data": "x"}
        stages = models | {
            "x": {"kind": "load_data", "factory": f"{HERE}.samples", "label": 1},
            "scores": {"kind": "evaluate", **both},
            "peaks": {"kind": f"{HERE}.peak", **both},
        }
        config = {"name": "mine", "stages": stages, "cache": False, "task": "none"}
        config["metrics"] = [{"_target_": f"{HERE}.mean_error", "higher_is_better": False}]
        config["limits"] = {"max": {"peak": 5}, "max_drop": {"mean_error": 1.5}}
        manifest = run_experiment(check(config), claim_version(root, "mine"), [])
        assert manifest.status == "ok", [
            manifest.reason,
            *(it.reason for it in manifest.stages.values()),
        ]
    return root


def test_both_serve_as_limits(root):
    gates = [read_report(root / "mine" / it).manifest.gates for it in ("v0001", "v0002")]

    assert [[(it.name, it.found, it.passed) for it in own] for own in gates] == [
        [("max.peak", 4.5, True), ("max_drop.mean_error", 1.0, True)],
        [("max.peak", 6.0, False), ("max_drop.mean_error", 2.0, False)],
    ]


def test_the_headline_the_first_table_and_the_layers_have_them(root):
    report = read_report(root / "mine/v0001")
    layers = joined_layers(report)

    low, high = re.search(
        r"mean_error 1 \(\+1 .*? (\S+) to (\S+), lower is better\)", report.manifest.verdict
    ).groups()
    assert 0.5 <= float(low) < 1 < float(high) <= 1.5
    assert re.search(r"\| net \| 1 \|.*\| 4.5 V \|", (report.folder / "report.md").read_text())
    (group,) = column_groups(report, layers)
    assert [(it.name, it.cells[0].text) for it in group.columns] == [("float", "3"), ("net", "4.5")]
    assert [(it.name, it.alarms) for it in layers] == [("scale", {"high": "warning"})]


@pytest.mark.parametrize(
    ("flags", "verdict"), [((), "regression"), (("--tolerance", "peak=2"), "same")]
)
def test_diff_goes_by_their_direction(flags, verdict, root, capsys):
    main(["diff", str(root / "mine/v0001"), str(root / "mine/v0002"), "--json", *flags])

    found = json.loads(capsys.readouterr().out)
    moves = {it["figure"]: it for it in found["figures"] if it["model"] == "net"}
    assert [moves["peak"][key] for key in ("old", "new", "verdict")] == [4.5, 6, verdict]
    assert [moves["mean_error"][key] for key in ("old", "new", "verdict")] == [1, 2, "regression"]
    assert "interval" in moves["mean_error"]["note"]
    assert [it["layer"] for it in found["layers"]] == ["scale"] * (verdict == "regression")


def test_the_index_draws_their_trends(root):
    write_index(root)

    page = (root / "index.html").read_text(encoding="utf-8")
    assert 'aria-label="peak: 4.5 V, 6 V"' in page
    assert re.search(r'aria-label="mean_error: 1 \([^)]* to [^)]*\), 2 \([^)]*\)"', page)


@pytest.mark.parametrize(("objections", "expected"), [([], "check"), (["reject"], "reject")])
def test_an_analysis_may_object_but_without_scores_it_cannot_vouch(objections, expected):
    own = {"onnx": [pipeline.Objection(decision=it, reason="too hot") for it in objections]}
    results = {"onnx": made("export_onnx"), "heat": pipeline.Result(kind="heat", objections=own)}

    assert [it.decision for it in decide(in_memory(results))] == [expected]
