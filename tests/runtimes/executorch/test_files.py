"""Our own .pte files with their graphs, and those that ExecuTorch's own tools made."""

import dataclasses
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import pipeline
from pipeline.core.errors import InputError, NoLayersError
from pipeline.data.batch import Batch
from pipeline.profiling.timing.settings import Launch
from pipeline.runtimes.executorch import library
from tests import networks


@pytest.fixture(scope="module")
def saved(int8_pte, tmp_path_factory):
    return int8_pte.save(tmp_path_factory.mktemp("saved"))


@pytest.fixture(scope="module")
def bare(saved, tmp_path_factory):
    return Path(shutil.copy(saved, tmp_path_factory.mktemp("bare")))


class Mixer(nn.Module):
    def forward(self, x, *, gain):
        plain = x.contiguous()
        sums = plain.sum(1) * gain.view(-1, 1, 1), plain.amax((1, 2, 3))
        return {"sums": sums, "twice": x + x}


@pytest.fixture(scope="module")
def channels_last(tmp_path_factory):
    """Of up to 4 samples."""
    library.bindings()
    from executorch.exir import to_edge

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    axes = dict.fromkeys(("x", "gain"), {0: torch.export.Dim("batch", max=4)})  # noqa: RUF024
    program = torch.export.export(Mixer(), (x,), {"gain": torch.ones(2)}, dynamic_shapes=axes)
    path = tmp_path_factory.mktemp("foreign") / "mixer.pte"
    path.write_bytes(to_edge(program).to_executorch().buffer)
    return path


def test_a_saved_program_comes_back_with_its_graph(saved, int8_pte, net):
    back, batch = pipeline.load_model(saved), net.held_out.first()

    assert back.why_no_layers is None
    assert back.provenance.quantization_id == int8_pte.provenance.quantization_id
    assert back.lowered == int8_pte.lowered
    assert back.content() == int8_pte.content()
    assert torch.equal(back.run(batch)[""], int8_pte.run(batch)[""])


def test_the_files_hold_no_path_of_this_machine(saved):
    with zipfile.ZipFile(f"{saved}.graph") as graph:
        content = saved.read_bytes() + b"".join(map(graph.read, graph.namelist()))

    for path in (Path(__file__).parents[3], sys.prefix, saved.parent):
        assert str(path).encode() not in content


def test_the_program_runs_in_plain_executorch(saved, net):
    from executorch.runtime import Runtime

    (x,) = net.held_out.first().inputs
    program = Runtime.get().load_program(saved)

    (found,) = program.load_method("forward").execute([x])

    assert (found - net.module(x)).norm() < 0.1 * found.norm()


def test_the_graph_of_another_program_is_not_taken(saved, float_pte, tmp_path):
    shutil.copy(f"{saved}.graph", tmp_path)
    (tmp_path / "model.pte").write_bytes(float_pte.program)

    back = pipeline.load_model(tmp_path / "model.pte")

    assert back.source_graph() is None
    assert back.provenance.precision == "float"


def test_a_program_alone_is_scored_and_left_out_of_analyses_by_layer(bare, saved, net):
    models = {"float": net.module, "bare": bare, "ours": saved}

    _, alone, ours = pipeline.evaluate(models, net.held_out).tables["scores"]
    weights = pipeline.compare_weights(models, net.held_out)

    assert pipeline.load_model(bare).provenance.precision == "quantized"
    assert (alone["runtime"], alone["parameters"]) == ("executorch", None)
    assert (alone["sqnr_db"], alone["size_bytes"]) == (ours["sqnr_db"], bare.stat().st_size)
    assert [it.model for it in weights.findings if it.code == "layers_not_read"] == ["bare"]
    assert {row["model"] for row in weights.tables["weights"]} == {"ours"}
    for order in ([net.module, bare], [bare, net.module, saved]):
        with pytest.raises(NoLayersError):
            pipeline.featuremap_similarity(order, net.held_out)


def test_an_unnamed_output_takes_the_name_that_the_reference_has_for_it(bare, net):
    named = nn.Sequential(net.module, networks.Apply(lambda it: {"top": it[:, 0], "logits": it}))

    scores = pipeline.evaluate([named, bare], net.held_out, output="logits").tables["scores"]

    assert scores[1]["sqnr_db"] > 20


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "double": torch.Tensor.double,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_of_a_batch_gives_the_same_result(layout, channels_last, float_pte, net):
    (images,), x, gain = net.held_out.first().inputs, torch.randn(5, 3, 4, 5), torch.randn(5)
    (sums, peaks), twice = Mixer()(x, gain=gain).values()

    ours = float_pte.run(Batch((layout(images),)))
    theirs = pipeline.load_model(channels_last).run(Batch((gain, layout(x)), ("gain", "x")))

    torch.testing.assert_close(ours[""], net.module(images), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(theirs, {"sums.0": sums, "sums.1": peaks, "twice": twice})


def test_an_open_batch_is_not_filled_up_to_its_bound(channels_last):
    assert pipeline.load_model(channels_last).fixed_batch_size == 1


def rewritten(content, change):
    from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

    file = deserialize_pte_binary(content)
    change(file.program.execution_plan[0])
    return bytes(serialize_pte_binary(file, extract_delegate_segments=False))


def with_a_damaged_delegate(content):
    at = content.index(b"XN01") + 64  # in the graph that this mark opens
    return content[:at] + b"\xff" * 256 + content[at + 256 :]


def with_outside_weights(plan):
    from executorch.exir.schema import ExtraTensorInfo, TensorDataLocation

    info = ExtraTensorInfo(fully_qualified_name="weight", location=TensorDataLocation.EXTERNAL)
    plan.values[0].val = dataclasses.replace(plan.values[0].val, extra_tensor_info=info)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda it: b"", "not an ExecuTorch program"),
        (lambda it: b"version https://git-lfs.github.com/spec/v1", "not an ExecuTorch program"),
        (lambda it: it[:200], "truncated"),
        (lambda it: it[:-200], "truncated"),
        (with_a_damaged_delegate, "damaged"),
        (lambda it: rewritten(it, lambda plan: setattr(plan, "name", "encode")), "only encode"),
        (lambda it: it.replace(b"XnnpackBackend", b"UnknownBackend"), "UnknownBackend"),
        (lambda it: it.replace(b"aten::erf", b"mine::erf"), "mine::erf"),
        (lambda it: rewritten(it, with_outside_weights), r"\.ptd"),
    ],
)
def test_a_file_that_cannot_run_is_refused_with_the_cause(spoil, cause, bare, tmp_path):
    (tmp_path / "bad.pte").write_bytes(spoil(bare.read_bytes()))

    with pytest.raises(InputError, match=cause):
        pipeline.load_model(tmp_path / "bad.pte")


def test_a_timed_call_outlives_another_thread_pool(float_pte, net):
    runtime, batch = float_pte.backend, net.held_out.first()
    timed = float_pte.program, [runtime.inputs(float_pte, batch)]

    with (
        runtime.timed_calls(*timed, Launch(2, "cpu")) as first,
        runtime.timed_calls(*timed, Launch(1, "cpu")) as second,
    ):
        results = [it.calls[0]()[0].clone() for it in (first, second)]

    for found in results:
        torch.testing.assert_close(found, net.module(*batch.inputs), atol=1e-4, rtol=1e-4)
