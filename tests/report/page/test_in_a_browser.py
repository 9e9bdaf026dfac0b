"""The page as a reader meets it. Figures are held against the stored report's own JSON."""

import json
import re
import shutil

import pytest

from benchmarks.deep_report import deepened
from pipeline import Finding
from pipeline.report.__main__ import main
from pipeline.report.index.page import write_index
from pipeline.report.store import files as store
from pipeline.report.store.manifest import StageRecord
from pipeline.report.views.render import write_pages
from tests.report import made_up
from tests.report.made_up import FORMAT_1

pytestmark = pytest.mark.slow

MARKUP = '</script><img src=x onerror="alert(1)"><a href="https://x.test"><b>x</b></a>&amp;'
SHOWN = "#layer-table tr[data-covers]:not([hidden])"


def stored(stage, table, **wanted):
    rows = json.loads((FORMAT_1 / "stages" / stage / "result.json").read_text())["tables"][table]
    return [row for row in rows if wanted.items() <= row.items()]


def rendered(folder):
    assert main(["render", str(folder)]) == 0
    return folder / "index.html"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Alone in its folder, as an attachment is."""
    root = tmp_path_factory.mktemp("tiny")
    page = rendered(shutil.copytree(FORMAT_1, root / "tiny" / "v0001"))
    return shutil.copyfile(page, tmp_path_factory.mktemp("mail") / "index.html")


def names(page):
    return page.locator(f"{SHOWN} .path").all_text_contents()


def heading(page, group, model):
    """The button that sorts by a model's column under a group."""
    position = page.evaluate(
        """([group, model]) => {
          const [groups, own] = document.getElementById("layer-table").tHead.rows;
          const titles = [...groups.cells].flatMap(c => Array(c.colSpan)
            .fill(c.firstChild?.textContent));
          return [...own.cells].findIndex((c, i) => titles[i] === group && c.textContent === model);
        }""",
        [group, model],
    )
    return page.locator("#layer-table > thead tr:last-child button").nth(position)


def test_the_answer_fits_on_a_laptops_first_screen(visit, tiny):
    page = visit(tiny, viewport={"width": 1366, "height": 768})

    (score,), (cover,) = stored("scores", "scores", model="onnx"), stored("placement", "coverage")
    quality, _, size, share = page.locator(".tile b").all_text_contents()
    assert quality == f"{score['accuracy']:.1%}"
    assert float(size.split()[0]) == pytest.approx(score["size_bytes"] / 1000, abs=0.01)
    assert float(share[:-1]) == pytest.approx(100 * cover["mac_share"], abs=0.5)
    assert page.locator("#verdict dt .check").count() == 2  # onnx and tuned
    assert page.locator("#verdict a").first.get_attribute("href") == "stages/onnx/model.onnx"
    box = page.locator(".tiles").bounding_box()
    assert box["y"] + box["height"] < 768
    assert page.evaluate("document.documentElement.scrollWidth") <= 1366
    slower, fallback, *_ = page.locator(".finding.warning").all_inner_texts()
    assert re.search("What happened.*the speed of.*What to do", slower, re.DOTALL)
    assert re.search("What happened.*:erf.*What to do", fallback, re.DOTALL)


def test_sorting_goes_by_value_and_puts_the_unmeasured_last(visit, tiny):
    page = visit(tiny)
    own = {
        row["covers"][0]: row["local_sqnr_db"] for row in stored("drift", "layers", model="onnx")
    }
    assert own["conv"] < own["fc"] < 100 < own[":erf"]  # as text, the last would come first

    heading(page, "Own, dB", "onnx").click()
    rising = names(page)
    heading(page, "Own, dB", "onnx").click()

    assert rising == ["conv", "fc", ":erf", ":flatten", "<no layer>"]
    assert names(page) == [":erf", "fc", "conv", ":flatten", "<no layer>"]
    assert page.get_attribute("#layer-table [aria-sort]", "aria-sort") == "descending"


def test_filtering_by_words_and_by_choice(visit, tiny):
    page = visit(tiny)

    for words, left in (("NORM", ["conv"]), ("qgemm accel", ["fc"]), ("nothing", [])):
        page.fill("#layer-filter", words)
        assert names(page) == left
    assert page.text_content("#layer-count") == "0 of 5 layers match."
    page.fill("#layer-filter", "")
    page.select_option("#layer-choice", "off")
    assert names(page) == [":erf"]


def test_a_row_opens_its_histograms_with_the_range_and_its_source_line(visit, tiny):
    page = visit(tiny)
    (stats,) = stored("stats", "layers", model="onnx", layer="relu", part="outputs")

    page.locator("#layer-1 button").press("Enter")
    page.wait_for_selector(".panel[data-state=drawn]")

    figure = page.locator(".panel figure.histogram", has_text="onnx: output")
    counts = [int(it.rpartition(" ")[2]) for it in figure.locator("title").all_text_contents()]
    assert counts == [count for count in stats["histogram"] if count]
    assert page.text_content(".panel code.source") == "tiny_net.py:14"
    (weights,) = stored("quantizers", "quantizers", layer="relu", part="weights")
    # Each channel's range is symmetric, so the distance between its ends follows its scale.
    steps = page.locator(".panel figure.channels").first.locator(".range").all()
    ends, count = [float(it.get_attribute("y1")[:-1]) for it in steps], len(weights["scales"])
    spans = [(ends[at] - ends[at + count]) / it for at, it in enumerate(weights["scales"])]
    assert spans == pytest.approx([spans[0]] * count, rel=0.01) and spans[0] > 0
    page.click("#layer-1 button")
    assert page.locator(".panel").count() == 0


def test_the_page_holds_all_that_it_needs(visit, tiny):
    """`visit` also fails the test if the page, alone in its folder, asks for any other file."""
    page = visit(tiny, address="#open=1,2,3,4,5&stages=stats,timing")
    page.wait_for_function("document.querySelectorAll('.panel[data-state=drawn]').length === 5")

    assert page.evaluate("performance.getEntriesByType('resource').map(it => it.name)") == []
    loaders = "[src]:not([src^='data:']), link:not([href^='data:']), iframe, object, [href*='//']"
    assert page.locator(loaders).count() == 0
    assert re.findall(r"@import|url\((?!#)|\bfetch\(|WebSocket", tiny.read_text()) == []


def test_every_column_is_explained(visit, tiny):
    page = visit(tiny)
    page.click("#layer-1 button")
    page.wait_for_selector(".panel[data-state=drawn]")

    titles = page.locator("th").evaluate_all("all => all.map(th => [th.textContent, th.title])")

    assert len(titles) > 200
    assert [name for name, title in titles if title in ("", "undefined")] == []


CONTRAST = """selector => {
  const light = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(v => v / 255)
      .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const node = document.querySelector(selector), style = getComputedStyle(node);
  const text = light(node instanceof SVGElement ? style.fill : style.color);
  const page = light(getComputedStyle(document.body).backgroundColor);
  return [Math.max(text, page) / Math.min(text, page), page > 0.5];
}"""


@pytest.mark.parametrize(
    ("scheme", "media", "is_light"),
    [("light", "screen", True), ("dark", "screen", False), ("dark", "print", True)],
)
def test_text_has_the_contrast_that_wcag_asks_for(scheme, media, is_light, visit, tiny):
    page = visit(tiny, color_scheme=scheme, media=media)

    for text in ("h1", ".muted", ".tag.warning", ".tag.ok", "a", ".x-tick text", ".graph text"):
        contrast, on_light = page.evaluate(CONTRAST, text)
        assert (contrast >= 4.5, on_light) == (True, is_light), text
    marks = "all => all.map(tag => getComputedStyle(tag, '::before').content)"
    assert set(page.locator(".tag.warning, .tag.ok").evaluate_all(marks)) == {'"▲"', '"✓"'}


def test_names_and_errors_stay_text(visit, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "tiny" / "v0001")
    for file in folder.rglob("*.json"):
        text = file.read_text()
        for name in ("conv", "tiny_net.py:14"):
            text = text.replace(f'"{name}"', json.dumps(MARKUP))
        file.write_text(text)
    failed = StageRecord(kind="evaluate", status="failed", reason=MARKUP).model_dump()
    made_up.edit(folder / "manifest.json", lambda it: it["stages"].update(broken=failed))
    finding = Finding(code=MARKUP, severity="error", layer=MARKUP, message=MARKUP, advice=MARKUP)
    made_up.edit(
        folder / "stages/drift/result.json", lambda it: it["findings"].append(finding.model_dump())
    )
    page = visit(rendered(folder))

    page.click("#layer-1 button")
    page.wait_for_selector(".panel[data-state=drawn]")

    assert names(page)[0] == page.text_content("code.source") == MARKUP
    assert page.text_content(".problem") == f"broken failed: {MARKUP}"
    assert MARKUP in page.text_content("figure[data-chart=error] .plot")
    assert page.locator("img, a[href^=http], .chart a b, .problem b").count() == 0


def test_a_failed_run_says_so_and_shows_what_it_has(visit, tmp_path):
    stages = {
        "timing": StageRecord(kind="latency", status="failed", reason="no room"),
        "split": StageRecord(kind="deploy_device", status="skipped", reason="needs timing"),
    }
    manifest = {"status": "failed", "stages": stages}
    folder = made_up.write(tmp_path / "mine" / "v0001", manifest=manifest, timing=None, split=None)
    page = visit(rendered(folder))

    assert page.text_content("#verdict strong") == "Incomplete: 1 stage failed (timing)"
    assert page.locator(".tile b").all_text_contents() == ["90.0%", "1 kB"]
    assert "stage timing failed" in page.inner_text(".tiles")
    assert page.text_content(".graph .failed .state") == "✕ failed, 0.0 s"
    page.click(".graph .failed")
    assert "no room" in page.wait_for_selector("#stage-timing[open]").text_content()


def test_the_index_leads_through_a_sweep_to_its_jobs(visit, tmp_path):
    drift = made_up.drift({"a": (40, 40), "b": (30, 29)})
    jobs = {"seed=0": {"drift": drift}, "seed=1": {"drift": drift}}
    sweep = made_up.write_sweep(tmp_path / "mine" / "v0001", jobs)
    job = sweep / "jobs" / "1" / "index.html"
    pages = [rendered(sweep), job]
    write_index(tmp_path)
    page = visit(tmp_path / "index.html", loads=pages)

    page.locator("a[href='mine/v0001/index.html']").first.click()
    page.click("a[href='jobs/1/index.html']")

    assert "b: 29.0 dB" in page.text_content("figure[data-chart=error]")
    assert list(tmp_path.rglob("*.js")) == []
    assert max(file.stat().st_size for file in tmp_path.rglob("*.html")) < 200_000


@pytest.mark.parametrize("tab", ["chromium"], indirect=True)  # it is the slowest test here
def test_two_thousand_layers_fit_and_can_all_be_reached(visit, tmp_path):
    write_pages(deepened(store.read_report(FORMAT_1), 2000, tmp_path))
    page = visit(tmp_path / "index.html")

    assert (tmp_path / "index.html").stat().st_size < 15e6
    assert page.text_content("#layer-count") == "2,001 layers. The first 300 are shown."
    page.fill("#layer-filter", "stages.499.fc")
    page.click(SHOWN)
    assert page.wait_for_selector(".panel[data-state=drawn] figure.histogram rect")
    assert names(page) == ["backbone.encoder.stages.499.fc"]
