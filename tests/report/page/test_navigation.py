"""Moving through the page: links, Back, reload, the keyboard, a phone and a printer."""

import re
import shutil

import pytest

from pipeline import Finding, Result
from pipeline.report.index.page import write_index
from tests.report import made_up
from tests.report.page.test_in_a_browser import heading, names, rendered

pytestmark = pytest.mark.slow

PHONE = {"width": 375, "height": 700}
OVERRIDE = '{match: "blocks.7", activations: {range: percentile, percentile: 99.9}}'
ADVICE = "Set `activations.range` and run again."
BLOCKS = [f"blocks.{number}" for number in range(40)]
SEE_THE_LAYER = "#findings ~ * a[href='#layer-31']"
IN_VIEW = """selector => {
  const {left, top, bottom} = document.querySelector(selector)?.getClientRects()[0] ?? {};
  const there = top && document.elementFromPoint(left + 8, (top + bottom) / 2);
  return there?.closest(selector) != null;
}"""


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
    return {
        "filter": page.input_value("#layer-filter"),
        "only": page.input_value("#layer-choice"),
        "rows": names(page),
        "open": page.locator("tr:has([aria-expanded=true]) .path").all_text_contents(),
        "stages": page.locator("details[data-stage][open] > summary > b").all_text_contents(),
    }


def focused(page, selector):
    return page.evaluate("it => document.activeElement === document.querySelector(it)", selector)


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
    page = visit(job, loads=[sweep, first, *folder.glob("jobs/*.js")])

    assert page.locator("#trail a").first.evaluate("link => link.href") == index.as_uri()
    page.click("#trail >> text=Sweep v0003")
    page.wait_for_selector("h1:text-is('mine v0003')")
    assert page.locator("#trail a").first.evaluate("link => link.href") == index.as_uri()
    page.click("#trail >> text=Previous")
    page.wait_for_selector("h1:text-is('mine v0001')")
