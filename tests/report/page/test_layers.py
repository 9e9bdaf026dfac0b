"""Rows of many stages become one row for each layer."""

import base64
import gzip
import json

from pipeline import Finding, Result
from pipeline.report.views.page.layer_details import packed_details
from pipeline.report.views.page.layer_table import column_groups
from pipeline.report.views.page.layers import joined_layers
from tests.report.made_up import in_memory

GROUP = ["conv", "bn", "relu"]


def row(*covers, model="onnx", call=0, **figures):
    named = {"layer": covers[-1], "covers": list(covers), "call": call}
    return {"model": model, "reference": "float", **named, **figures}


def result(kind, *rows, table="layers", **fields):
    return Result(kind=kind, tables={table: list(rows)}, **fields)


def errors(*rows, **fields):
    return result("featuremap_similarity", *rows, **fields)


def labels(**results):
    return [layer.label for layer in joined_layers(in_memory(results))]


def cells(**results):
    report = in_memory(results)
    return {
        (group.title, column.name): [cell.text for cell in column.cells]
        for group in column_groups(report, joined_layers(report))
        for column in group.columns
    }


def test_an_unfused_model_gives_a_group_the_figure_of_its_last_member_and_no_own_error():
    apart = [
        row(name, model="eager", sqnr_db=db, local_sqnr_db=db)
        for name, db in zip(GROUP, (50.0, 45.0, 40.0), strict=True)
    ]

    table = cells(drift=errors(*apart, row(*GROUP, sqnr_db=30.0, local_sqnr_db=31.0)))

    assert table == {
        ("Against float, dB", "eager"): ["40.0"],
        ("Against float, dB", "onnx"): ["30.0"],
        ("Own, dB", "onnx"): ["31.0"],
    }


def test_each_call_of_a_shared_module_has_its_row():
    drift = errors(row("act", sqnr_db=40.0), row("fc"), row("act", call=1, sqnr_db=20.0))

    assert labels(drift=drift) == ["act", "fc", "act (call 1)"]
    assert cells(drift=drift)["Against float, dB", "onnx"] == ["40.0", "–", "20.0"]  # noqa: RUF001


def test_a_fused_group_has_the_call_of_its_first_member():
    groups = row("stem", "act"), row("twice", "act", call=1), row("twice", "act", call=2)

    assert labels(drift=errors(*groups)) == ["stem", "twice", "twice (call 1)"]


def test_a_layer_that_only_one_stage_knows_stands_where_it_runs():
    placed = [row(name, device="cpu") for name in ("first", "a", "between", "b")]

    assert labels(
        drift=errors(row("a"), row("b")),
        split=result("deploy_device", *placed, table="placement"),
        ops=result("profile_ops", row("slowest", self_ms=2.0), row("a", self_ms=1.0)),
    ) == ["first", "a", "between", "b", "slowest"]


def test_a_ranking_gives_the_running_order_only_if_it_recorded_it():
    def order(*rows):
        layers = joined_layers(in_memory({"blame": result("sensitivity", *rows)}))
        return [(layer.label, layer.is_placed) for layer in layers]

    assert order(row("b", position=1), row("a", position=0)) == [("a", True), ("b", True)]
    assert order(row("b"), row("a")) == [("b", False), ("a", False)]


def test_each_group_of_columns_says_its_own_number_of_samples():
    drift = errors(row("a", sqnr_db=15.0, local_sqnr_db=20.0), summary={"samples": 32})
    ranked = row("a", part="both", sqnr_db=19.0, exact=True)
    blame = result("sensitivity", ranked, summary={"samples": 447})
    report = in_memory({"drift": drift, "blame": blame})

    groups = column_groups(report, joined_layers(report))

    assert [it.samples for it in groups] == ["32 samples", "32 samples", "447 samples"]


def test_of_several_outputs_the_worst_is_shown_and_nan_is_worse_than_any():
    outputs = [row("rnn", sqnr_db=50.0), row("rnn", sqnr_db=20.0), row("rnn", state="identical")]
    broken = [row("fc", sqnr_db=5.0), row("fc", sqnr_db=60.0, state="nonfinite")]

    assert cells(drift=errors(*outputs, *broken))["Against float, dB", "onnx"] == ["20.0", "NaN"]


def test_an_estimate_and_a_float_kernel_are_marked_in_words():
    blame = [row("a", part="both", sqnr_db=30.0, exact=True), row("a", part="weights", sqnr_db=9.0)]
    blame.append(row("b", part="both", sqnr_db=44.0, exact=False))
    ran = [row("a", kernel="QLinearConv"), row("b", kernel="Conv", causes=["bits"])]

    table = cells(blame=result("sensitivity", *blame), ran=result("kernels", *ran, table="kernels"))

    assert table["Sensitivity, dB", "onnx"] == ["30.0", "≈44.0"]
    assert table["Kernel", "onnx"] == ["QLinearConv", "Conv (float)"]


def test_a_kernel_that_spans_two_rows_counts_once_for_the_first():
    table = cells(
        drift=errors(row("conv"), row("add")),
        ops=result("profile_ops", row("conv", "add", self_ms=1.5)),
    )

    assert table["Time, ms", "onnx"] == ["1.500+", "–"]  # noqa: RUF001


def test_two_stages_on_one_model_keep_their_columns_apart():
    def on(device):
        return result("deploy_device", row("fc", device=device), table="placement")

    assert cells(bpu=on("cpu"), nnapi=on("accelerator")) == {
        ("Placement, estimated", "onnx (bpu)"): ["CPU"],
        ("Placement, estimated", "onnx (nnapi)"): ["accelerator"],
    }


def test_a_finding_marks_the_call_that_it_names():
    finding = Finding(
        code="clipping", severity="warning", layer="act", message="act (call 1) clips"
    )
    drift = errors(row("act"), row("act", call=1), findings=[finding])

    layers = joined_layers(in_memory({"drift": drift}))

    assert [layer.alarms for layer in layers] == [{}, {"clipping": "warning"}]


def test_details_that_do_not_fit_merge_channels_and_keep_the_outlier():
    highs = [1 + (at * 37 % 101) / 100 for at in range(256)]
    highs[100] = 500.0
    channels = [row("fc", part="outputs", min=-high, max=high) for high in highs]
    stats = Result(kind="featuremap_stats", tables={"layers": [row("fc")], "channels": channels})
    layers = joined_layers(in_memory({"stats": stats}))

    def opened(text):
        content = json.loads(gzip.decompress(base64.b64decode(text)))
        return content["layers"][0]["channels"], content["note"]

    whole = packed_details(layers, 10**6)
    ((full,), no_note), ((merged,), note) = map(
        opened, (whole, packed_details(layers, len(whole) - 1))
    )

    assert (len(full["high"]), no_note) == (256, "")
    assert (merged["width"], merged["high"].index(500)) == (8, 100 // 8)
    assert "To keep this page small" in note
