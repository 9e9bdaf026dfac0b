"""A language model's charts, from tables that are written by hand."""

from types import SimpleNamespace

from pipeline.core.results import Measurement, Result
from pipeline.report.views.page.kl_charts import map_charts, size_charts

LAYERS = [
    ("net.0.attn.q", 4, 0.01),
    ("net.0.mlp.up", 8, 0.001),
    ("net.1.attn.q", 4, 0.1),
    ("lm_head", 8, 0.01),
]
ROWS = [{"layer": name, "bits": bits, "predicted_kl": kl} for name, bits, kl in LAYERS]
SIZES = [
    {"file_bytes": 70_000_000, "predicted_kl": 0.08, "layers_at_8_bits": 0},
    {"file_bytes": 90_000_000, "predicted_kl": 0.04, "layers_at_8_bits": 2},
]
MADE = Result(kind="quantize", tables={"precisions": ROWS, "sizes": SIZES})


def report(**results):
    def of_kind(kind):
        return {stage: it for stage, it in results.items() if it.kind == kind}

    return SimpleNamespace(results=results, of_kind=of_kind)


def test_the_map_has_blocks_by_projection_and_the_head_beside_them():
    (chart,) = map_charts(report(small=MADE))

    (panel,) = chart.panels
    assert [name for name, _ in panel.rows] == ["attn.q", "mlp.up", "lm_head"]
    cells = [(it.x, it.style.name) for it in panel.marks if it.shape == "bar"]
    assert cells == [
        ((-0.5, 0.5), "≥ 0.01"),
        ((-0.5, 0.5), "≥ 0.001"),
        ((0.5, 1.5), "≥ 0.1"),
        ((-0.5, 1.5), "≥ 0.01"),
    ]
    dots = [it.tip.partition(",")[0] for it in panel.marks if it.shape == "point"]
    assert dots == ["net.0.mlp.up", "lm_head"]


def test_the_map_prefers_the_ranking_and_keeps_the_running_order():
    rows = [it | {"model": "small", "position": at} for at, it in enumerate(ROWS[:2])]
    rows[1]["predicted_kl"] = 1.0
    blame = Result(
        kind="sensitivity", summary={"models": {"small": {}}}, tables={"layers": rows[::-1]}
    )

    (chart,) = map_charts(report(small=MADE, blame=blame))

    assert chart.stage == "blame"
    assert [it.style.name for it in chart.marks if it.shape == "bar"] == ["≥ 0.01", "≥ 1"]


def test_measured_models_stand_beside_the_estimated_curve():
    measurements = [
        Measurement(name="kl", model="float", value=0.0),
        Measurement(name="file_bytes", model="float", value=500_000_000),
        Measurement(name="kl", model="small", value=0.05, low=0.04, high=0.07),
        Measurement(name="file_bytes", model="small", value=90_000_000),
    ]
    scores = Result(kind="evaluate", measurements=measurements)

    (chart,) = size_charts(report(small=MADE, scores=scores))

    curve, _, _, interval, point = chart.marks
    assert (curve.style.name, curve.x, curve.y) == ("estimate", [70, 90], [0.08, 0.04])
    assert (point.x, point.y, interval.y) == ([90], [0.05], [0.04, 0.07])
    assert chart.panels[0].y.is_log
