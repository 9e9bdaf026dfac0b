"""Cells stay short on the page, and whole in the CSV file."""

import csv
import json

import pytest

from pipeline import Result
from pipeline.report.formats import cell
from pipeline.report.store.manifest import StageRecord
from pipeline.report.writing.writer import RunWriter


def test_a_histogram_is_drawn_on_a_log_scale_with_its_gaps():
    assert cell("histogram", [0, 1, 7, 127]) == "·▂▄█"
    assert cell("histogram", [1] * 4096) == "█" * 32


def test_scales_show_their_span():
    assert cell("scales", [0.5, 0.25, 2.0]) == "0.25 to 2 (3)"


@pytest.mark.slow
def test_a_long_table_is_cut_on_the_page_and_whole_in_its_file(tmp_path):
    table = [{"layer": f"layer{number}", "histogram": [number, 1]} for number in range(20_001)]
    writer = RunWriter(tmp_path, "long", {}, [])

    writer.add_result("stats", Result(kind="featuremap_stats", tables={"layers": table}), {})
    writer.add_stage("stats", StageRecord(kind="featuremap_stats", status="ok"))
    writer.finish("never")

    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "layer19999" in page and "layer20000" not in page  # 40,000 cells in two columns
    assert "The first 20,000 of 20,001 rows" in page
    with (tmp_path / "stages/stats/layers.csv").open(encoding="utf-8") as file:
        assert json.loads(list(csv.DictReader(file))[-1]["histogram"]) == [20_000, 1]


def test_a_figure_that_rounds_to_a_thousand_has_no_exponent():
    assert [cell("median_ms", ms) for ms in (999.4, 999.7, 1000.2)] == ["999", "1,000", "1,000"]
