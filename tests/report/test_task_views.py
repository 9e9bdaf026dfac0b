"""Every view leads with the task's own score, and `diff` knows when the task is another."""

import json
import re

import pytest

from pipeline import Finding, Result
from pipeline.core.results import Measurement, Objection
from pipeline.report.__main__ import main
from pipeline.report.decisions.next_step import next_step
from pipeline.report.index.page import write_index
from pipeline.report.store.files import read_report
from pipeline.report.views.page.model_charts import frontier_charts
from pipeline.report.views.render import write_pages
from tests.report.made_up import in_memory, made, scores, write, write_sweep

NEEDS = {"calib": ["float"], "onnx": ["calib"], "scores": ["float", "onnx"]}


def figure(name, value, before=None, **more):
    """A share, whose interval is a point to each side. Without `before`, against the reference."""
    sign = 1 if more.get("higher_is_better", True) else -1
    start = max(sign, 0) if before is None else before
    drop = sign * (start - value)
    own = {"low": value - 0.01, "high": value + 0.01, "reference_value": start, "drop": drop}
    own |= {"drop_low": drop - 0.01, "drop_high": drop + 0.01, "relative": before is None}
    return {"name": name, "value": value, "unit": "fraction", **own, **more}


def scored(task, *figures, sqnr_db=30.0, models=("onnx",), conditions=None, **summary):
    shared = {"about": "quality", "reference": "float", "samples": 300}
    shared["conditions"] = conditions or {}
    own = [*figures, {"name": "sqnr_db", "value": sqnr_db, "unit": "dB", "relative": True}]
    measurements = [
        Measurement(model="float", **shared, **it | {"value": it.get("reference_value")})
        for it in own
    ]
    measurements += [Measurement(model=model, **shared, **it) for model in models for it in own]
    return Result(
        kind="evaluate",
        summary={"task": task, "task_reason": "it hums", "notes": ["a guess"], **summary},
        measurements=measurements,
        objections={"onnx": [Objection(decision="check", reason="it lost some")]},
    )


WER = figure("wer", 0.08, 0.05, higher_is_better=False)
CHANGED_WORDS = figure("transcript_wer", 0.04, higher_is_better=False)
SPEECH = scored("speech", WER, CHANGED_WORDS)


def run_of(folder, result):
    models = {"float": made("load_model", "float", size=4000), "onnx": made("export_onnx")}
    return write(folder, scores=result, manifest={"needs": NEEDS}, **models)


@pytest.fixture
def said(capsys):
    def said(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return said


def views(folder, said):
    write_pages(read_report(folder))
    page = (folder / "index.html").read_text().split("<body>")[1].split("<script")[0]
    found = [page, (folder / "report.md").read_text(), said("show", folder), said("junit", folder)]
    return [" ".join(it.replace("&#39;", "'").split()) for it in found]


def test_the_score_leads_with_the_references_and_the_interval(tmp_path, said):
    folder = run_of(tmp_path / "mine/v0001", SPEECH)
    change = "+3.0 points against float's 5.0%, 95% interval +2.0 to +4.0, lower is better"
    lead = f"8.0% WER ({change})"
    tile = f'<b>8.0%</b> WER</p><p class="muted">{change}'

    for text, wanted in zip(views(folder, said), (tile, lead, lead, lead), strict=True):
        assert wanted in text and "speech, since it hums" in text and "a guess" in text
        assert not re.search("accuracy|agreement", text)
    assert lead in said("diff", folder, folder)
    write_index(tmp_path)
    index = (tmp_path / "index.html").read_text()
    assert index.index(">WER<") < index.index(">transcript WER<") and "(+2.0 to +4.0)" in index


def test_without_labels_the_agreement_leads_and_the_reason_is_given(tmp_path, said):
    gap = {"name": "map", "value": None, "reason": "no label has a box"}
    folder = run_of(tmp_path, scored("detection", gap, figure("detection_agreement", 0.9)))

    lead = r"90\.0%.{0,5}detection agreement.{0,50}95% interval 89\.0% to 91\.0%.{0,30}300 samples"

    for text in views(folder, said)[:3]:
        assert re.search(lead, text)
        assert "No mAP: no label has a box" in text


def test_with_no_task_there_is_only_the_sqnr(tmp_path, said):
    for text in views(run_of(tmp_path, scored("none")), said):
        assert "30.0 dB" in text and not re.search("accuracy|agreement|labels", text)


def test_a_sweep_has_each_jobs_interval(tmp_path, said):
    folder = write_sweep(tmp_path, {"a=1": {"scores": SPEECH}, "a=2": {"scores": SPEECH}})

    assert "| onnx | 8.0% | +3.0 pt (+2.0 to +4.0) | 4.0% |" in views(folder, said)[1]
    row = json.loads((folder / "sweep.json").read_text())["tables"]["sweep"][1]
    assert (row["task"], row["score"], row["score_reference_value"]) == ("speech", "wer", 0.05)
    assert (row["score_drop_low"], row["score_drop_high"]) == pytest.approx((0.02, 0.04))


def test_many_metrics_models_and_findings_fit_a_screen(tmp_path, said):
    figures = [figure(it, 0.7, 0.8) for it in ("miou", "accuracy", "f1")]
    figures += [figure(it, 0.9) for it in ("agreement", "foreground_agreement")]
    models = ["fused", "float_onnx", "calib", "qat", "int8", "onnx"]
    result = scored("segmentation", *figures, models=models, notes=["a long note " * 9] * 3)
    result.findings = [
        Finding(code=f"c{n}", severity="warning", message="word " * 30, advice="word " * 30)
        for n in range(5)
    ]

    lines = said("show", run_of(tmp_path, result)).splitlines()

    assert sum(-(-len(it) // 120) or 1 for it in lines) <= 30
    assert any(re.match(r"model +mIoU +agreement +SQNR", it) for it in lines)


@pytest.mark.parametrize(
    ("figures", "goal"),
    [
        ([WER, CHANGED_WORDS], " ++stages.tuned.max_drop.wer=0.01"),
        ([CHANGED_WORDS], " ++stages.tuned.max.transcript_wer=0.01"),
        (
            [figure("rmse", 33, 30, unit="", higher_is_better=False)],
            " ++stages.tuned.max_drop.rmse=0.3",
        ),
        (
            [figure("map", 0.4, 0.4), figure("detection_agreement", 0.8)],
            " ++stages.tuned.min.detection_agreement=0.99",
        ),
        ([figure("neighbour_overlap", 0.7)], " ++stages.tuned.min.neighbour_overlap=0.9"),
        ([], ""),
    ],
)
def test_the_next_step_is_a_goal_in_the_score(figures, goal):
    results = {"float": made("load_model", "float"), "calib": made("calibrate", "fake_quantized")}
    results |= {"onnx": made("export_onnx"), "scores": scored("any", *figures)}

    step = next_step(in_memory(results, needs=NEEDS), [])

    assert step.command == f"quantscope +experiment=tune{goal}"


def test_the_step_after_tune_is_a_stricter_goal_for_that_stage():
    own = scored("speech", WER)
    figures = [it for it in own.measurements if it.model == "onnx"]
    tuned = made("tune").model_copy(update={"measurements": figures, "objections": own.objections})
    results = {"float": made("load_model", "float"), "onnx": tuned}

    step = str(next_step(in_memory(results, needs={"onnx": ["float"]}), []))

    assert "++stages.onnx.max_drop.wer=0.01" in step and "+experiment" not in step


def test_the_frontier_is_drawn_in_the_score_with_its_goal():
    point = {"trial": "a", "speedup": 2.0, "on_frontier": True, "chosen": True, "changes": ""}
    tables = {"frontier": [point | {"sqnr_db": 30.0, "wer": 0.08}]}
    tables["goals"] = [{"goal": "max_drop.wer", "wanted": 0.01}, {"goal": "target", "wanted": "x"}]
    own = [it for it in SPEECH.measurements if it.model == "onnx"]

    (chart,) = frontier_charts(
        in_memory({"onnx": Result(kind="tune", tables=tables, measurements=own)})
    )

    assert chart.marks[-1].y == [0.08] and "Down" in chart.caption
    levels = [it.y[0] for it in chart.marks if it.shape == "line" and it.x[0] != it.x[1]]
    assert levels == pytest.approx([0.05, 0.06])


ARGMAX = scores(accuracy=None, agreement=0.84)  # as an embedding model's was stored
ARGMAX.tables["scores"][0]["accuracy"] = None
COSINE, MASKS = figure("cosine", 0.99, unit=""), figure("miou", 0.6, 0.6)
PAIRS = figure("spearman", 0.85, 0.86)


@pytest.mark.parametrize(
    ("old", "new", "outcome", "regressions"),
    [
        (ARGMAX, scored("embedding", COSINE), "no_regression", []),
        (ARGMAX, scored("embedding", COSINE, sqnr_db=20), "regression", ["sqnr_db"]),
        (ARGMAX, scored("none"), "no_regression", []),
        (ARGMAX, scored("detection", conditions={"matched": True}, sqnr_db=40), "incomparable", []),
        # A score against labels is gone, and an SQNR that held cannot stand in for it.
        (scores(), scored("none"), "incomparable", []),
        (scores(), scored("multilabel", figure("accuracy", 0.98, 0.99)), "incomparable", []),
        # The reference has the accuracy that it had, so it is the same figure.
        (
            scores(),
            scored("segmentation", MASKS, figure("accuracy", 0.9, 0.91)),
            "no_regression",
            [],
        ),
        (
            scores(),
            scored("segmentation", MASKS, figure("accuracy", 0.8, 0.91)),
            "regression",
            ["accuracy"],
        ),
        (SPEECH, scored("speech", CHANGED_WORDS), "regression", ["wer"]),
        (SPEECH, scored("speech", WER | {"value": 0.1}, CHANGED_WORDS), "regression", ["wer"]),
        (SPEECH, scored("speech", WER | {"value": 0.05}, CHANGED_WORDS), "no_regression", []),
        (
            scored("embedding", PAIRS),
            scored("embedding", figure("spearman", 0.7, 0.71), task_settings={"pooling": "cls"}),
            "incomparable",
            [],
        ),
    ],
)
def test_diff_compares_only_what_means_the_same(tmp_path, said, old, new, outcome, regressions):
    folders = [write(tmp_path / name, scores=it) for name, it in (("v0001", old), ("v0002", new))]

    found = json.loads(said("diff", *folders, "--json"))

    worse = [
        it for it in found["figures"] if (it["model"], it["verdict"]) == ("onnx", "regression")
    ]
    assert (found["outcome"], [it["figure"] for it in worse]) == (outcome, regressions)
