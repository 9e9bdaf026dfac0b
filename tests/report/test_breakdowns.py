"""What the views say of profiles, and of findings that share a code but not a remedy."""

import pytest

from pipeline import Finding, Result
from pipeline.report.__main__ import main
from pipeline.report.store import files as store
from pipeline.report.store import versions
from pipeline.report.store.manifest import StageRecord
from pipeline.report.views.breakdowns import breakdowns
from pipeline.report.writing.writer import RunWriter

SETTING = {"batch_size": 8, "threads": 1}


def total(model, *shares, simulated=False):
    names = ("integer_share", "float_share", "conversion_share", "other_share")
    return {"model": model, "simulated": simulated, **dict(zip(names, shares, strict=True))}


def layer(model, covers, share):
    named = {"layer": covers[-1], "covers": covers, "call": 0}
    return {"model": model, **named, "self_ms": 10 * share, "share": share}


def length(model, size, median_ms, activation_bytes):
    figures = {"median_ms": median_ms, "activation_bytes": activation_bytes}
    return {"model": model, "simulated": False, "sequence_length": size, **figures}


OPS = Result(
    kind="profile_ops",
    summary=SETTING,
    tables={
        "totals": [
            total("int8", 0, 0.5, 0.4, 0.1, simulated=True),
            total("hidden", None, None, None, None),
        ],
        "layers": [
            layer("int8", ["<no layer>"], 0.5),
            layer("int8", ["conv", "norm", "relu"], 0.3),
            layer("int8", ["fc"], 0.2),
            layer("hidden", ["<no layer>"], 1),
        ],
        "not_measured": [{"model": "hidden", "figure": "role", "reason": "it is compiled"}],
        "files": [{"file": "int8.trace.json"}, {"file": "elsewhere.trace.json"}],
    },
)
ATTENTION = Result(
    kind="profile_module",
    summary={"module": "block.attention", **SETTING},
    tables={
        "lengths": [
            length("float", 64, 1.0, 1000),
            length("float", 128, 2.0, 4000),
            length("float", 1024, None, None),
            length("onnx", 64, None, None),
        ],
        "growth": [{"model": "float", "time_exponent": 1.0, "memory_exponent": 2.0}],
    },
)


@pytest.fixture
def folder(tmp_path):
    return versions.claim_version(tmp_path, "mine")


def views_of(folder, capsys, **results):
    writer = RunWriter(folder, "mine", {}, [])
    for stage_id, result in results.items():
        writer.add_result(stage_id, result, {})
        writer.add_stage(stage_id, StageRecord(kind=result.kind, status="ok"))
        (folder / "stages" / stage_id / "int8.trace.json").touch()
    writer.finish("never")
    main(["show", str(folder)])
    pages = [(folder / name).read_text() for name in ("index.html", "report.md")]
    return [*pages, " ".join(capsys.readouterr().out.split())]


def test_every_view_says_where_the_time_goes(folder, capsys):
    page, markdown, screen = views_of(folder, capsys, ops=OPS)

    (part,) = breakdowns(store.read_report(folder))
    assert part.grid.rows == [
        ["int8 (simulated)", "0.0%", "50.0%", "40.0%", "10.0%", "conv + 2 fused, 30.0%"],
        ["hidden", *["–"] * 5],  # noqa: RUF001
    ]
    for text in (page, markdown, screen):
        assert "conv + 2 fused, 30.0%" in text and "hidden: it is compiled" in text
    for text in (page, markdown):
        assert "stages/ops/int8.trace.json" in text and "stages/ops/elsewhere" not in text


def test_every_view_shows_a_modules_growth_over_the_lengths_that_ran(folder, capsys):
    texts = views_of(folder, capsys, attention=ATTENTION)

    (part,) = breakdowns(store.read_report(folder))
    assert part.grid.rows == [
        ["float", "64 to 128", "1 to 2", "1 kB to 4 kB", "1.00", "2.00"],
        ["onnx", *["–"] * 5],  # noqa: RUF001
    ]
    assert all("block.attention alone" in text and "1 kB to 4 kB" in text for text in texts)


def test_each_finding_keeps_its_own_advice(folder, capsys):
    found = [
        Finding(
            code="float_fallback", severity="warning", message=message, advice=advice, cause=message
        )
        for message, advice in (("signed", "Use uint8."), ("clamped", "Use asymmetric."))
    ]

    for text in views_of(folder, capsys, execution=Result(kind="kernels", findings=found)):
        listed = text[text.index("signed") :]  # the verdict above has the first remedy too
        places = [listed.index(part) for part in ("signed", "Use uint8", "clamped", "Use asym")]
        assert places == sorted(places)
