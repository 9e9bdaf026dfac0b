import random
import sys
from itertools import pairwise

import pytest
import torch
from torch import nn

from pipeline.analysis.layer_edges import layer_edges
from pipeline.core.results import Result
from pipeline.report.store.files import read_report
from pipeline.report.views.page.layers import joined_layers
from pipeline.report.views.page.layout import ranks
from pipeline.report.views.page.model_graph import model_graph
from pipeline.report.views.render import write_pages
from tests.report import made_up
from tests.report.page import graphs


def drawn(**results):
    report = made_up.in_memory(results)
    return model_graph(report, joined_layers(report), "onnx")


def boxes(level):
    return {box.name: box for rank in level.ranks for box, *_ in rank.boxes}


@pytest.mark.parametrize("seed", range(20))
def test_the_layout_has_just_the_graphs_edges_and_no_boxes_overlap(seed):
    chance = random.Random(seed)
    inputs = [
        set(chance.sample(range(at), min(at, chance.randrange(4)))) for at in range(2 * seed + 1)
    ]

    rows = ranks(inputs)

    found = {
        it.node: {f.source for f in it.feeds} for row in rows for it in row if it.node is not None
    }
    assert found == dict(enumerate(inputs))
    for above, row in pairwise(rows):
        assert all(any(f is it for it in above) for spot in row for f in spot.feeds)
    for row in rows:
        centres = [it.at for it in row if it.node is not None]
        assert all(b - a > 0.999 for a, b in pairwise(centres))


def test_the_stored_edges_are_those_of_the_forward_pass():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.drop = nn.Linear(3, 3), nn.Dropout()

        def forward(self, x):
            return (self.fc(self.drop(self.fc(x))) + x).flatten(1)

    rows = layer_edges({"net": Residual().eval()}, torch.ones(2, 2, 3))

    assert [(it["layer"], it["call"], it["inputs"], it["is_reshape"]) for it in rows] == [
        ("<input 0>", 0, [], False),
        ("fc", 0, [0], False),
        ("fc", 1, [1], False),
        (":add", 0, [0, 2], False),
        (":flatten", 0, [3], True),
        ("<output 0>", 0, [4], False),
    ]


def test_a_module_shows_its_worst_layer_and_an_unmeasured_layer_shows_nothing():
    graph = drawn(drift=graphs.drift())

    top = boxes(graph.top)
    assert [it.key for it in graph.colourings] == ["error"]
    assert list(top) == ["<input 0>", "stem", "body", "head"]
    assert [it.shades for it in top.values()] == [
        [None],
        [(0, "45.0 dB")],
        [(3, "12.0 dB")],
        [None],
    ]
    first = boxes(top["body"].inside)["body.0"]
    assert {name: it.shades[0].level for name, it in boxes(first.inside).items()} == {
        "conv": 1,
        ":add": 2,
    }
    # The skip connection runs beside the conv, so two edges reach the sum.
    assert [len(rank.curves) for rank in first.inside.ranks] == [0, 2, 2, 1]


def test_a_module_sums_its_times_and_counts_its_layers_on_the_cpu():
    times = {"stem": 0.1, "body.0.conv": 0.3, "body.1.conv": 0.6}
    rows = [{"model": "onnx", "layer": k, "self_ms": 10 * v, "share": v} for k, v in times.items()]
    devices = {"stem": "accelerator", "body.0.conv": "cpu", "body.1.conv": "accelerator"}

    graph = drawn(
        drift=graphs.drift(),
        ops=Result(kind="profile_ops", tables={"layers": rows}),
        split=made_up.placement(**devices),
    )

    top = boxes(graph.top)
    assert [it.key for it in graph.colourings] == ["error", "time", "placement"]
    assert top["stem"].shades[1:] == [(2, "1 ms, 10%"), (0, "accelerator")]
    assert top["body"].shades[1:] == [(3, "9 ms, 90%"), (1, "1 of 2 on CPU")]


def test_only_a_quantized_layer_on_a_float_kernel_is_coloured_as_a_fault():
    execution = made_up.kernels(**{"stem": True, "body.0.conv": False, "head": False})
    execution.tables["kernels"][1]["causes"] = ["no_kernel"]

    top = boxes(drawn(drift=graphs.drift(), execution=execution).top)

    shades = [top[name].shades[1] for name in ("stem", "body", "head")]
    assert shades == [(0, "QLinearConv"), (2, "Conv (float)"), (4, "Conv")]


def test_modules_that_take_turns_get_a_box_for_each_turn():
    names = ["a.0.x", "a.0.y", "b.0.x", "b.0.y", "a.1.x", "a.1.y"]
    network = {name: names[at - 1 : at] for at, name in enumerate(names)}

    graph = drawn(drift=graphs.drift(network, dict.fromkeys(names, 30)))

    assert [[it.name for it, *_ in rank.boxes] for rank in graph.top.ranks] == [
        ["a.0"],
        ["b.0"],
        ["a.1"],
    ]


def test_the_many_inputs_of_a_kv_cache_share_one_box():
    cache = [f"<input {at}>" for at in range(5)]
    result = graphs.drift({name: [] for name in cache} | {"attention": cache}, {"attention": 30})
    for row in result.tables["layer_graph"][:5]:
        row["type"] = "input"

    graph = drawn(drift=result)

    assert (list(boxes(graph.top)), graph.top.width) == (["<5 inputs>", "attention"], 0.94)


def test_a_report_from_before_edges_were_stored_has_no_picture():
    report = read_report(made_up.FORMAT_1)

    assert model_graph(report, joined_layers(report), "onnx") is None


def test_without_the_layout_package_the_page_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "fast_sugiyama", None)

    write_pages(read_report(made_up.write(tmp_path, drift=graphs.drift())))

    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert 'id="no-graph"' in page and 'id="model-graph"' not in page
    assert 'href="#stage-drift"' in page
    assert 'id="add-errors"' not in page


def test_a_run_that_scored_only_the_outputs_gives_the_command_for_each_layers_error(tmp_path):
    manifest = {"needs": {"scores": ["float", "onnx", "samples"]}}

    write_pages(read_report(made_up.write(tmp_path, manifest=manifest)))

    added = "{kind:featuremap_similarity,models:[float,onnx],data:samples}"
    assert added in (tmp_path / "index.html").read_text(encoding="utf-8")
