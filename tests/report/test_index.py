"""The index of an output root, and `list`."""

import html
import re
import shutil

import pytest

from pipeline import Finding, Result
from pipeline.report.__main__ import main
from pipeline.report.index import page as index
from pipeline.report.index.headlines import MEMO_FILE, read_headlines
from pipeline.report.index.page import write_index
from pipeline.report.store import files as store
from pipeline.report.store import versions
from pipeline.report.store.manifest import Process, StageRecord
from tests.report.made_up import (
    HOSTILE,
    drift,
    edit,
    placement,
    scores,
    timings,
    with_boxes,
    write,
    write_sweep,
)


@pytest.fixture
def add(tmp_path):
    return lambda **options: write(versions.claim_version(tmp_path, "mine"), **options)


def page(root):
    write_index(root)
    return (root / "index.html").read_text(encoding="utf-8")


def rows(root):
    """The text of each row's cells, by its first word or two."""
    found = {}
    for row in re.findall(r"<tr[^>]*>\s*(<td.*?)</tr>", page(root), re.DOTALL):
        cells = re.findall(r"<td[^>]*>(.*?)</td>", row, re.DOTALL)
        texts = [" ".join(html.unescape(re.sub("<[^>]*>", " ", it)).split()) for it in cells]
        found.setdefault(re.match(r"job \d+|\S+", texts[0])[0], texts[1:])
    return found


def test_versions_come_newest_first_with_their_figures_and_changes(add, tmp_path):
    add(manifest={"verdict": "No faults found. onnx: 90.0%.", "verdict_title": "No faults found"})
    add(
        scores=scores(accuracy=0.92, agreement=0.978, sqnr_db=25.0),
        timing=timings(4.0),
        split=placement(3),
        manifest={"failed_gates": ["max_partitions=1"], "overrides": ["output_root=x", "a=b"]},
    )

    found = rows(tmp_path)

    assert list(found) == ["v0002", "v0001"]
    assert found["v0001"] == [
        *("ok", "onnx", "90.0% −1.0 pt against float's 91.0%", "98.0%"),
        *("30.0 dB", "2.00×", "1 kB", "1", "No faults found"),
    ]
    assert found["v0002"] == [
        *("gate failed", "onnx", "92.0% +2.0 pt better +1.0 pt against float's 91.0%"),
        *("97.8% −0.2 pt", "25.0 dB −5.0 dB worse"),
        *("1.00× −50% worse", "1 kB =", "3 +2 worse", "a=b"),
    ]


def test_a_line_is_drawn_to_scale_and_needs_no_script_or_network(add, tmp_path):
    for sqnr_db in (20.0, 40.0, 30.0):
        add(scores=scores(sqnr_db=sqnr_db))

    text = page(tmp_path)

    # 150 × 36 with a margin of 4: the lowest is at 32, and the highest at 4.
    path = '<path class="joined" d="M4.0 32.0L75.0 4.0M75.0 4.0L146.0 18.0"'
    assert f'SQNR: 20.0 dB, 40.0 dB, 30.0 dB">\n{path}' in text
    assert "<script" not in text and "http" not in text


@pytest.mark.parametrize(
    ("other", "without_trend"),
    [
        ({"config": {"seed": 1}}, [0, 1, 2]),
        ({"timing": timings(hardware="EPYC")}, [3]),
        ({"split": placement(target="npu")}, [5]),
        ({"model": {"factory": "your.net"}}, [0, 1, 2, 3, 4, 5]),
        ({"manifest": {"status": "failed"}}, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_no_trend_across_runs_that_cannot_be_compared(other, without_trend, add, tmp_path):
    add(), add(**other)
    assert [
        n for n, it in enumerate(rows(tmp_path)["v0002"][2:8]) if "=" not in it
    ] == without_trend

    add(scores=scores(sqnr_db=33.0))
    assert rows(tmp_path)["v0003"][4] == "33.0 dB +3.0 dB better"
    assert ("It was 30.0 dB in v0001" in page(tmp_path).partition('"version">v0002')[0]) == (
        2 in without_trend
    )


def test_a_noisy_speed_up_has_a_star_and_is_never_called_worse(add, tmp_path, capsys):
    add(), add(timing=timings(8.0, noise="a busy core"))

    assert rows(tmp_path)["v0002"][5] == "0.50×*"
    main(["list", str(tmp_path)])
    assert re.search(r"2\.00× .*0\.50×\* .*\* a noisy timing", capsys.readouterr().out, re.DOTALL)


def test_a_trend_has_intervals_and_no_line_to_a_noisy_timing(add, tmp_path):
    for ms, noise in ((2.0, None), (2.0, None), (4.0, "a busy core"), (2.0, None)):
        add(timing=timings(ms, noise=noise))

    trend = page(tmp_path).partition('aria-label="speed-up')[2].partition("</svg>")[0]

    # 28 units stand for 60% of 2.10, around 1.525. So 2.0 is at 7.4, 1.9 at 9.7 and 2.1 at 5.2.
    assert 'class="joined" d="M4.0 7.4L51.3 7.4"' in trend
    assert 'class="intervals" d="M4.0 9.7V5.2M' in trend
    assert trend.count('class="noisy"') == 1


def test_a_sweeps_jobs_follow_those_with_the_same_overrides(tmp_path):
    def job(sqnr_db):
        return {"scores": scores(sqnr_db=sqnr_db)}

    write_sweep(tmp_path / "mine/v0001", {"recipe=x": job(30.0), "recipe=y": job(10.0)})
    write_sweep(tmp_path / "mine/v0002", {"recipe=y": job(12.0), "recipe=x": job(30.0)})

    found = rows(tmp_path)

    assert (found["job 0"][4], found["job 0"][-1]) == ("12.0 dB +2.0 dB better", "recipe=y")
    assert found["job 1"][4] == "30.0 dB ="


def test_reports_in_any_state_are_listed(add, tmp_path, capsys):
    running = {"status": "running", "stages_left": {"blame": "sensitivity"}}
    add(manifest=running | {"process": Process()})
    add(manifest=running | {"process": Process(started=1.0)})
    edit(add() / "manifest.json", lambda it: it.update(schema=2))
    (add() / "stages/scores/result.json").write_text("{")
    edit(add() / "stages/scores/result.json", lambda it: it["tables"].update(scores=[{}]))
    edit(add() / "manifest.json", lambda it: it["environment"].update(git="main"))
    (add() / "config.yaml").unlink()
    add(manifest={"stages": {"onnx": StageRecord(kind="export_onnx", status="cached")}})
    (tmp_path / "notes.txt").touch()

    found = rows(tmp_path)

    states = ["running", "interrupted", *["unreadable"] * 4, "ok", "ok"]
    assert [row[0] for row in found.values()][::-1] == states
    assert "blame" in found["v0001"][-1] and "blame" in found["v0002"][-1]
    assert "mine/v0003/manifest.json has format 2" in found["v0003"][-1]
    assert found["v0008"][2] == "90.0% = −1.0 pt against float's 91.0%"
    assert main(["list", str(tmp_path)]) == 0
    listed = " ".join(capsys.readouterr().out.split())
    assert re.search(r"mine/v0008 \S+ \S+ ok onnx 90.0% 30.0 dB 2.00× 1 kB 1 ", listed)


def test_names_stay_text(add, tmp_path, capsys):
    folder = add(manifest={"verdict": HOSTILE, "overrides": [HOSTILE]}, split=placement(1, HOSTILE))
    (folder / "index.html").touch()
    folder.parent.rename(tmp_path / "a #<b>")

    text = page(tmp_path)
    main(["list", str(tmp_path)])

    assert "<img" not in text and "<b>" not in text and "\x00" not in text
    assert 'href="a%20%23%3Cb%3E/v0001/index.html"' in text
    assert "\x1b" not in capsys.readouterr().out


def test_only_new_versions_are_read_and_never_their_layers(add, tmp_path, monkeypatch):
    first = add(drift=drift({"a": (1, 1)}))
    write_index(tmp_path)
    add(drift=drift({"a": (1, 1)}))
    read, original = [], store._read_json
    monkeypatch.setattr(
        store, "_read_json", lambda *given: read.append(given[0]) or original(*given)
    )

    assert rows(tmp_path)["v0002"][4] == "30.0 dB ="
    assert read and not [it for it in read if first in it.parents or "drift" in it.parts]


@pytest.mark.parametrize("state", ["identical", "nonfinite"])
def test_an_output_with_no_finite_sqnr_does_not_cost_the_memo(state, add, tmp_path, monkeypatch):
    add(scores=with_boxes(None, state))
    fresh = page(tmp_path)
    monkeypatch.setattr(store, "_read_json", lambda path, _: pytest.fail(f"{path} was read again"))

    assert page(tmp_path) == fresh


def test_what_is_remembered_is_what_was_read(add, tmp_path):
    add(scores=scores(sqnr_db=None)), add(), write_sweep(tmp_path / "s/v0001", {"a=1": {}})
    fresh = page(tmp_path)

    assert page(tmp_path) == fresh and "identical" in fresh
    (tmp_path / MEMO_FILE).write_text("{")
    assert page(tmp_path) == fresh


def test_a_version_that_changes_or_goes_is_noticed(add, tmp_path):
    first, second = add(), add()
    write_index(tmp_path)

    shutil.rmtree(first)
    edit(second / "manifest.json", lambda it: it.update(status="failed"))

    assert {name: row[0] for name, row in rows(tmp_path).items()} == {"v0002": "failed"}


def test_a_run_that_ends_while_the_index_is_written_is_in_it(add, tmp_path, monkeypatch):
    add()
    late = [add]

    def headlines(*arguments, **options):
        found = read_headlines(*arguments, **options)
        return (late and late.pop()(), found)[1]

    monkeypatch.setattr(index, "read_headlines", headlines)

    assert list(rows(tmp_path)) == ["v0002", "v0001"]


def test_render_writes_the_index_of_an_output_root_afresh(add, tmp_path, capsys):
    result = add() / "stages/scores/result.json"
    write_index(tmp_path)
    edit(result, lambda it: it["tables"]["scores"][1].update(sqnr_db=12.5))

    assert main(["render", str(tmp_path)]) == 0
    assert "12.5 dB" in (tmp_path / "index.html").read_text(encoding="utf-8")
    assert main(["render", str(result.parent)]) == 1
    assert "manifest.json" in capsys.readouterr().err


def test_a_job_whose_device_is_absent_is_skipped(tmp_path):
    absent = Finding(code="device_absent", severity="warning", message="no GPU")
    jobs = {"device=cpu": {}, "device=cuda": {"timing": Result(kind="latency", findings=[absent])}}
    write_sweep(tmp_path / "mine" / "v0001", jobs)

    found = rows(tmp_path)

    assert (found["job 0"][0], found["job 1"][0]) == ("ok", "skipped")
