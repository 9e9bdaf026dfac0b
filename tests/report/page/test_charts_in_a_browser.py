"""The charts and the model's graph, as a reader meets them."""

import json
import shutil

import pytest

from pipeline.report.__main__ import main
from tests.report import made_up
from tests.report.made_up import FORMAT_1
from tests.report.page import graphs

pytestmark = pytest.mark.slow

OVERPRINTED = """selector => {
  const boxes = [...document.querySelectorAll(selector)]
    .map(it => [it.textContent, it.getBoundingClientRect()]).filter(([, box]) => box.width);
  const apart = (a, b) => a.right < b.left + 1 || b.right < a.left + 1
    || a.bottom < b.top + 2 || b.bottom < a.top + 2;
  const pairs = boxes.flatMap(([one, a], at) =>
    boxes.slice(0, at).filter(([, b]) => !apart(a, b)).map(([two]) => [one, two]));
  return [boxes.length, pairs];
}"""
LEAVES = ".node:not(summary)"


def rendered(folder):
    assert main(["render", str(folder)]) == 0
    return folder / "index.html"


def percents(marks, name):
    return [float(it.get_attribute(name).rstrip("%")) for it in marks.all()]


def test_on_a_phone_no_labels_overprint_and_a_bar_leads_to_its_layer(visit, tmp_path):
    file = rendered(shutil.copytree(FORMAT_1, tmp_path / "tiny" / "v0001"))
    page = visit(file)
    page.set_viewport_size({"width": 360, "height": 700})

    names = page.locator(".chart").evaluate_all("all => all.map(it => it.dataset.chart)")
    assert names == ["error", "sensitivity", "time", "latency", "frontier", "partitions"]
    count, pairs = page.evaluate(OVERPRINTED, ".chart text, .row-label > *")
    assert count > 40 and pairs == []
    assert file.stat().st_size < 400_000
    bar = page.locator("[data-chart=time] a").first
    name = bar.locator("title").text_content().rpartition(": ")[0]
    bar.locator("rect").click()
    assert name in page.wait_for_selector(".panel[data-state=drawn] b").text_content()

    stages = json.loads((FORMAT_1 / "manifest.json").read_text())["stages"]
    assert page.locator("svg.graph g").count() == len(stages)
    qat = page.locator("svg.graph a[href='#stage-qat'] .state").text_content()
    assert qat == f"✓ {stages['qat']['seconds']:.1f} s"


def test_the_quantizers_range_is_drawn_into_a_histogram(visit, tmp_path):
    row = {"model": "onnx", "layer": "fc", "call": 0, "part": "outputs", "histogram": [5, 0, 2]}
    row |= {"histogram_low": -3, "histogram_high": 9, "range_min": -1.5, "range_max": 4}
    channels = [
        {"model": "onnx", "layer": "fc", "call": 0, "part": "outputs", "min": low, "max": high}
        for low, high in ((-3, 1), (0, 9))
    ]
    stats = made_up.Result(kind="featuremap_stats", tables={"layers": [row], "channels": channels})
    page = visit(rendered(made_up.write(tmp_path / "mine" / "v0001", stats=stats)))

    page.click("#layer-1")
    page.wait_for_selector(".panel[data-state=drawn]")

    # The axis runs from -3 to 9, with a margin of 4% at each end.
    ends = [100 * (it + 3.48) / 12.96 for it in (-1.5, 4)]
    assert percents(page.locator(".histogram .range"), "x1") == pytest.approx(ends)
    assert page.locator(".histogram title").all_text_contents() == ["-3 to 1: 5", "5 to 9: 2"]
    heights = percents(page.locator(".channels rect"), "height")
    assert heights == pytest.approx([400 / 12.96, 900 / 12.96])


def test_the_graph_folds_changes_colour_and_leads_to_a_layer(visit, tmp_path):
    split = made_up.placement(**{"stem": "accelerator", "body.1.conv": "cpu"})
    for row, partition in zip(split.tables["placement"], (0, None), strict=True):
        row["partition"] = partition
    page = visit(
        rendered(made_up.write(tmp_path / "a" / "v0001", drift=graphs.drift(), split=split))
    )
    page.set_viewport_size({"width": 360, "height": 700})

    def shown():
        script = "all => all.filter(it => it.checkVisibility()).map(it => it.innerText)"
        return dict(it.split("\n") for it in page.locator(LEAVES).evaluate_all(script))

    assert page.evaluate(OVERPRINTED, ".node") == [10, []]
    page.click("#graph-buttons [value=none]")
    assert shown() == {"<input 0>": "not measured", "stem": "45.0 dB", "head": "not measured"}
    page.click("#graph-buttons [value=worst]")
    assert (shown()["conv"], len(shown())) == ("12.0 dB", 5)
    page.click("[name=colour][value=placement]")
    page.reload()
    assert (shown()["conv"], shown()[":add"], len(shown())) == ("on CPU", "not measured", 5)

    page.locator("summary[title^='body.0']").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.wait_for_selector(".panel[data-state=drawn] b").text_content() == "body.0.conv"
    page.go_back()
    assert page.locator(".module[open]").count() == 3
