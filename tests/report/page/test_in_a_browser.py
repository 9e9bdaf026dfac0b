"""The page as a reader meets it. Figures are held against the stored report's own JSON.

Starting a browser costs more than any test, so every test that needs one is in this file.
Tests of one page stand together, since they share one load of it.
"""

import json
import re
import shutil

import pytest

from benchmarks.deep_report import deepened
from pipeline import Finding, Result
from pipeline.report.__main__ import main
from pipeline.report.index.page import write_index
from pipeline.report.store import files as store
from pipeline.report.store.manifest import StageRecord
from pipeline.report.views.render import write_pages
from tests.report import made_up
from tests.report.made_up import FORMAT_1
from tests.report.page import graphs

pytestmark = pytest.mark.slow

MARKUP = '</script><img src=x onerror="alert(1)"><a href="https://x.test"><b>x</b></a>&amp;'
SHOWN = "#layer-table tr[data-covers]:not([hidden])"
PHONE = {"width": 360, "height": 700}
OVERRIDE = '{match: "blocks.7", activations: {range: percentile, percentile: 99.9}}'
ADVICE = "Set `activations.range` and run again."
BLOCKS = [f"blocks.{number}" for number in range(40)]
SEE_THE_LAYER = "#findings ~ * a[href='#layer-31']"
STATE = """shown => {
  const texts = it => [...document.querySelectorAll(it)].map(each => each.textContent);
  const [filter, only] = ["filter", "choice"].map(it => document.querySelector(`#layer-${it}`));
  return {
    filter: filter.value, only: only.value, rows: texts(`${shown} .path`),
    open: texts("tr:has([aria-expanded=true]) .path"),
    stages: texts("details[data-stage][open] > summary > b"),
  };
}"""
IN_VIEW = """selector => {
  const {left, top, bottom} = document.querySelector(selector)?.getClientRects()[0] ?? {};
  const there = top && document.elementFromPoint(left + 8, (top + bottom) / 2);
  return there?.closest(selector) != null;
}"""
OVERPRINTED = """selector => {
  const boxes = [...document.querySelectorAll(selector)]
    .map(it => [it.textContent, it.getBoundingClientRect()]).filter(([, box]) => box.width);
  const apart = (a, b) => a.right < b.left + 1 || b.right < a.left + 1
    || a.bottom < b.top + 2 || b.bottom < a.top + 2;
  const pairs = boxes.flatMap(([one, a], at) =>
    boxes.slice(0, at).filter(([, b]) => !apart(a, b)).map(([two]) => [one, two]));
  return [boxes.length, pairs];
}"""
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


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    """It has a graph, a placement, and one layer with a histogram."""
    row = {"model": "onnx", "layer": "stem", "call": 0, "part": "outputs", "histogram": [5, 0, 2]}
    row |= {"histogram_low": -3, "histogram_high": 9, "range_min": -1.5, "range_max": 4}
    channels = [
        {"model": "onnx", "layer": "stem", "call": 0, "part": "outputs", "min": low, "max": high}
        for low, high in ((-3, 1), (0, 9))
    ]
    stats = made_up.Result(kind="featuremap_stats", tables={"layers": [row], "channels": channels})
    split = made_up.placement(**{"stem": "accelerator", "body.1.conv": "cpu"})
    for row, partition in zip(split.tables["placement"], (0, None), strict=True):
        row["partition"] = partition
    results = {"drift": graphs.drift(), "split": split, "stats": stats}
    return rendered(made_up.write(tmp_path_factory.mktemp("graph") / "a" / "v0001", **results))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Forty layers, of which each is 1 dB worse than the one before, with findings on two."""
    drift = made_up.drift({name: (60 - at, 50 - at) for at, name in enumerate(BLOCKS)})
    drift.findings = [
        Finding(code=code, severity=severity, layer=layer, message=f"{layer} is off", advice=ADVICE)
        for code, severity, layer in (
            ("clipping", "warning", "blocks.30"),
            ("clipping", "warning", "blocks.31"),
            ("wide_range", "info", "blocks.3"),
        )
    ]
    advice = {"model": "onnx", "layer": "blocks.7", "covers": ["blocks.7"], "call": 0}
    advice |= {"cause": "clipping", "sqnr_db": 20.0, "gain_db": 9.0, "override_text": OVERRIDE}
    summary = {"samples": 32, "models": {"onnx": {}}}
    blame = Result(kind="sensitivity", summary=summary, tables={"advice": [advice], "layers": []})
    folder = tmp_path_factory.mktemp("reports") / "mine" / "v0001"
    return rendered(made_up.write(folder, drift=drift, blame=blame))


def state(page):
    page.wait_for_selector("body[data-address=shown]")
    return page.evaluate(STATE, SHOWN)


def focused(page, selector):
    return page.evaluate("it => document.activeElement === document.querySelector(it)", selector)


def percents(marks, name):
    script = "(all, name) => all.map(it => parseFloat(it.getAttribute(name)))"
    return marks.evaluate_all(script, name)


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


def test_the_page_holds_all_that_it_needs(visit, tiny):
    """`visit` also fails the test if the page, alone in its folder, asks for any other file."""
    page = visit(tiny, address="#open=1,2,3,4,5&stages=stats,timing")
    page.wait_for_function("document.querySelectorAll('.panel[data-state=drawn]').length === 5")

    assert page.evaluate("performance.getEntriesByType('resource').map(it => it.name)") == []
    loaders = "[src]:not([src^='data:']), link:not([href^='data:']), iframe, object, [href*='//']"
    assert page.locator(loaders).count() == 0
    assert re.findall(r"@import|url\((?!#)|\bfetch\(|WebSocket", tiny.read_text()) == []


def test_the_answer_fits_on_a_laptops_first_screen(visit, tiny):
    page = visit(tiny)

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
    steps = page.locator(".panel figure.channels").first.locator(".range")
    ends, count = percents(steps, "y1"), len(weights["scales"])
    spans = [(ends[at] - ends[at + count]) / it for at, it in enumerate(weights["scales"])]
    assert spans == pytest.approx([spans[0]] * count, rel=0.01) and spans[0] > 0
    page.click("#layer-1 button")
    assert page.locator(".panel").count() == 0


def test_every_column_is_explained(visit, tiny):
    page = visit(tiny)
    page.click("#layer-1 button")
    page.wait_for_selector(".panel[data-state=drawn]")

    titles = page.locator("th").evaluate_all("all => all.map(th => [th.textContent, th.title])")

    assert len(titles) > 200
    assert [name for name, title in titles if title in ("", "undefined")] == []


def test_text_has_the_contrast_that_wcag_asks_for(visit, tiny):
    page = visit(tiny)
    modes = [("dark", "screen", False), ("dark", "print", True), ("light", "screen", True)]
    texts = ("h1", ".muted", ".tag.warning", ".tag.ok", "a", ".x-tick text", ".graph text")
    is_firefox = page.context.browser.browser_type.name == "firefox"

    # Firefox cannot be switched to dark mode or to print over WebDriver BiDi.
    for scheme, media, is_light in modes[-1:] if is_firefox else modes:
        if not is_firefox:
            page.emulate_media(color_scheme=scheme, media=media)
        for text in texts:
            contrast, on_light = page.evaluate(CONTRAST, text)
            assert (contrast >= 4.5, on_light) == (True, is_light), (text, scheme, media)
    marks = "all => all.map(tag => getComputedStyle(tag, '::before').content)"
    assert set(page.locator(".tag.warning, .tag.ok").evaluate_all(marks)) == {'"▲"', '"✓"'}


def test_on_a_phone_no_labels_overprint_and_a_bar_leads_to_its_layer(visit, tiny):
    page = visit(tiny, viewport=PHONE)

    names = page.locator(".chart").evaluate_all("all => all.map(it => it.dataset.chart)")
    assert names == ["error", "sensitivity", "time", "latency", "frontier", "partitions"]
    count, pairs = page.evaluate(OVERPRINTED, ".chart text, .row-label > *")
    assert count > 40 and pairs == []
    assert tiny.stat().st_size < 400_000
    bar = page.locator("[data-chart=time] a").first
    name = bar.locator("title").text_content().rpartition(": ")[0]
    bar.locator("rect").click()
    assert name in page.wait_for_selector(".panel[data-state=drawn] b").text_content()

    stages = json.loads((FORMAT_1 / "manifest.json").read_text())["stages"]
    assert page.locator("svg.graph g").count() == len(stages)
    qat = page.locator("svg.graph a[href='#stage-qat'] .state").text_content()
    assert qat == f"✓ {stages['qat']['seconds']:.1f} s"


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


def test_the_state_survives_a_reload_leaving_the_page_and_being_sent(visit, report):
    other = report.with_name("other.html")
    other.write_text("<!doctype html><title>another page</title>")
    page = visit(report, loads=[other])
    page.click("#stage-blame summary")
    page.fill("#layer-filter", "blocks.3")
    page.select_option("#layer-choice", "alarm")
    heading(page, "Own, dB", "onnx").click()
    page.click("#layer-31 button")
    wanted = {"filter": "blocks.3", "only": "alarm", "rows": ["blocks.31", "blocks.30"]}
    wanted |= {"open": ["blocks.30"], "stages": ["blame"]}
    assert state(page) == wanted
    address = page.evaluate("location.hash")

    page.reload()
    assert state(page) == wanted
    page.goto(other.as_uri())
    page.go_back()
    assert state(page) == wanted
    sent = visit(report, address=address)
    assert state(sent) == wanted
    sent.wait_for_function(IN_VIEW, arg="#layer-31")


def test_a_plain_link_opens_its_layer_or_stage_and_nonsense_changes_nothing(visit, report):
    page = visit(report, address="#layer-38")
    assert state(page)["open"] == ["blocks.37"]
    page.wait_for_function(IN_VIEW, arg="#layer-38")

    page.evaluate("location.hash = 'stage-blame'")
    page.wait_for_function(IN_VIEW, arg="#stage-blame[open] > summary")

    page.evaluate("location.hash = '%E0%&sort=99&only=x&open=0,99,x&stages=gone'")
    page.wait_for_selector("#stage-blame:not([open])")
    assert state(page) == {"filter": "", "only": "", "rows": BLOCKS, "open": [], "stages": []}


def test_the_keyboard_follows_a_link_and_back_undoes_it(visit, report):
    page = visit(report, address="#filter=blocks.12")

    page.press(SEE_THE_LAYER, "Enter")
    page.wait_for_function(IN_VIEW, arg="#layer-31")
    assert focused(page, "#layer-31 button")
    assert (state(page)["rows"], state(page)["open"]) == (BLOCKS, ["blocks.30"])
    page.keyboard.press("Enter")
    assert state(page)["open"] == []

    page.evaluate("history.back()")
    page.wait_for_function(IN_VIEW, arg=SEE_THE_LAYER)
    assert state(page)["rows"] == ["blocks.12"]
    assert focused(page, SEE_THE_LAYER)

    page.press("#menu a[href='#layers']", "Enter")
    page.keyboard.press("Tab")
    assert focused(page, "#layer-filter")
    assert state(page)["filter"] == "blocks.12"


def test_codes_are_found_options_are_code_and_paper_gets_the_folded_lists(visit, report):
    page = visit(report, address="#layer-4&filter=wide_range")

    assert names(page) == ["blocks.3"]  # the table has no column for a code that is only `info`
    page.wait_for_selector(".panel[data-state=drawn]")
    for place in (".panel p", ".finding.warning dd"):
        assert page.locator(f"{place} code").all_text_contents() == ["activations.range"]
    assert "`activations.range`" in report.with_name("report.md").read_text()

    assert not page.is_visible(".more li")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.is_visible(".more li")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert not page.is_visible(".more li")


def test_a_phone_scrolls_only_downwards_and_can_read_and_copy_an_override(visit, report):
    page = visit(report, address="#layer-31&stages=blame", viewport=PHONE)
    page.wait_for_selector(".panel[data-state=drawn]")

    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    for part in (page.locator("code.pasted", has_text=OVERRIDE), page.locator(".panel")):
        box = part.bounding_box()
        assert box["x"] >= 0 and 200 < box["width"] <= PHONE["width"] - box["x"]
    page.click(".override button")
    assert page.evaluate("String(getSelection())") == OVERRIDE
    assert page.text_content(".override button") == "Copied"


def test_links_lead_to_the_version_before_the_sweep_and_the_index(visit, report, tmp_path):
    first = rendered(shutil.copytree(report.parent, tmp_path / "mine" / "v0001"))
    assert re.findall('href="(\\.\\./[^"]*)"', first.read_text()) == []  # there is no index yet
    made_up.write(tmp_path / "mine" / "v0002")  # it has no page, so it is passed over
    folder = made_up.write_sweep(tmp_path / "mine" / "v0003", {"seed=0": {}})
    write_index(tmp_path)
    sweep, job, index = rendered(folder), folder / "jobs/0/index.html", tmp_path / "index.html"
    page = visit(job, loads=[sweep, first])

    assert page.locator("#trail a").first.evaluate("link => link.href") == index.as_uri()
    page.click("#trail >> text=Sweep v0003")
    page.wait_for_selector("h1:text-is('mine v0003')")
    assert page.locator("#trail a").first.evaluate("link => link.href") == index.as_uri()
    page.click("#trail >> text=Previous")
    page.wait_for_selector("h1:text-is('mine v0001')")


def test_the_quantizers_range_is_drawn_into_a_histogram(visit, residual):
    page = visit(residual)

    page.click("tr[data-covers=stem]")
    page.wait_for_selector(".panel[data-state=drawn]")

    # The axis runs from -3 to 9, with a margin of 4% at each end.
    ends = [100 * (it + 3.48) / 12.96 for it in (-1.5, 4)]
    assert percents(page.locator(".histogram .range"), "x1") == pytest.approx(ends)
    assert page.locator(".histogram title").all_text_contents() == ["-3 to 1: 5", "5 to 9: 2"]
    heights = percents(page.locator(".channels rect"), "height")
    assert heights == pytest.approx([400 / 12.96, 900 / 12.96])


def test_the_graph_folds_changes_colour_and_leads_to_a_layer(visit, residual):
    page = visit(residual, viewport=PHONE)

    def shown():
        script = "all => all.filter(it => it.checkVisibility()).map(it => it.innerText)"
        return dict(
            it.split("\n") for it in page.locator(".node:not(summary)").evaluate_all(script)
        )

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
