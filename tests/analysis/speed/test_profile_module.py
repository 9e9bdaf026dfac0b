import re
import threading
from collections import Counter

import onnx
import pytest
import torch
from torch import nn

import pipeline
from pipeline.analysis.speed.batches import at_length, sequence_axes
from pipeline.analysis.speed.module_profile import exponent
from pipeline.quantize.capture import to_graph
from pipeline.quantize.onnx_export import to_onnx
from pipeline.runtimes.parts import cut_out
from tests import networks, onnx_tools, torch_forms
from tests.helpers import assert_unchanged, findings, row, rows, run_onnx, snapshot

QUICK = {"warmup": 1, "runs": 3, "threads": 1}
WIDTH, LONGEST = 4, 512


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, *, mask=None):
        scores = self.query(x) @ x.transpose(1, 2)
        return (scores if mask is None else scores + mask).softmax(-1) @ x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Linear(3, WIDTH), Attention()
        self.head = nn.Linear(WIDTH, 2000)

    def forward(self, x):
        return self.head(self.attention(self.embed(x), mask=None))


class Limited(Net):
    def forward(self, x):
        return super().forward(x + torch.zeros(LONGEST, 3)[: x.shape[1]])


def sequences(*lengths):
    return pipeline.load_data([torch.randn(2, length, 3) for length in lengths], batch_size=2)


def profile(models, data=None, module="attention", **options):
    return pipeline.profile_module(models, data or sequences(8), module=module, **QUICK | options)


def part_output(model, path, batch, call=0):
    part = model.backend.find_part(model, path, call, batch)
    if callable(part):
        with torch.no_grad():
            result = part(model, batch).fresh()()
        return result[0] if isinstance(result, list | tuple) else result
    alone, inputs = cut_out(part, model, batch)
    return next(iter(alone.run(inputs).values()))


@pytest.fixture(scope="module")
def attention_forms(tmp_path_factory):
    torch.manual_seed(0)
    module, data = Net().eval(), sequences(8, 12)
    graph = to_graph(pipeline.load_model(module), data)
    path = tmp_path_factory.mktemp("attention") / "foreign.onnx"
    axes = {"x": {0: "batch", 1: "length"}}
    onnx_tools.export(module, {"x": data.first().inputs[0]}, path, dynamic_axes=axes)
    return {"float": module, "graph": graph, "onnx": to_onnx(graph, data), "foreign": path}


@pytest.mark.slow
def test_plain_attention_is_quadratic_in_a_fresh_process(attention_forms):
    models = {"limited": Limited().eval(), "foreign": attention_forms["foreign"]}
    result = profile(models, sequence_lengths=[1024, 128, 256, 512])

    for length in (128, 256, 512):
        found = row(result, "lengths", model="limited", sequence_length=length)
        scores, vectors = 2 * length * length * 4, 2 * length * WIDTH * 4
        assert found["activation_bytes"] == 2 * scores + vectors  # scores, softmax and the result
        assert (found["input_bytes"], found["weight_bytes"]) == (vectors, WIDTH * WIDTH * 4)
        assert found["median_ms"] > 0
        assert found["isolated"]
    too_long = row(result, "lengths", model="limited", sequence_length=1024)
    assert (too_long["median_ms"], too_long["peak_bytes"]) == (None, None)
    assert "must match the size" in too_long["reason"]
    assert row(result, "growth", model="limited")["lengths"] == [128, 256, 512]
    for name in models:
        assert row(result, "growth", model=name)["memory_exponent"] == pytest.approx(2, abs=0.05)
    assert [item.model for item in findings(result, "not_measured")] == ["limited"]
    assert [item.model for item in findings(result, "superlinear_memory")] == list(models)


@pytest.mark.usefixtures("in_process")
class TestInProcess:
    @pytest.mark.slow
    def test_every_form_measures_the_module_and_not_the_rest(self, attention_forms):
        before = snapshot(attention_forms["float"])
        result = profile(attention_forms, sequence_lengths=[100])
        assert_unchanged(attention_forms["float"], before)
        scores = 2 * 100 * 100 * 4  # the head's output is 20 times that
        for name in attention_forms:
            found = row(result, "lengths", model=name)
            assert scores <= found["activation_bytes"] <= 2.1 * scores, name
            assert found["weight_bytes"] < 2000  # and so are its weights
        assert result.tables["growth"] == []

    def test_a_cut_computes_what_the_module_does(self, attention_forms):
        module, batch = attention_forms["float"], sequences(20).first()
        expected = module.attention(module.embed(batch.inputs[0]))
        traced = torch.fx.symbolic_trace(module)
        for source in (*attention_forms.values(), traced):
            found = part_output(pipeline.load_model(source), "attention", batch)
            torch.testing.assert_close(found, expected)

    def test_a_linear_layer_is_linear_and_raises_nothing(self):
        result = profile(Net(), module="head", sequence_lengths=[10, 20, 40])
        assert row(result, "growth")["memory_exponent"] == pytest.approx(1)
        assert [r["memory_exponent"] for r in rows(result, "lengths")] == pytest.approx(
            [None, 1, 1]
        )
        assert not findings(result, "superlinear_memory")

    def test_a_quantized_block_keeps_its_integer_kernels(self, forms, held_out, tmp_path):
        batch, saved = held_out.first(), tmp_path / "optimized.onnx"
        alone, inputs = cut_out(
            forms.onnx.backend.find_part(forms.onnx, "3", 0, batch), forms.onnx, batch
        )
        run_onnx(alone.proto, inputs.inputs[0], saved)
        kernels = Counter(node.op_type for node in onnx.load(saved).graph.node)
        assert (kernels["QLinearConv"], kernels["Conv"]) == (2, 0)

    @pytest.mark.slow
    @pytest.mark.parametrize("convert", [torch_forms.converted, torch_forms.converted_fx])
    def test_a_torch_ao_block_gets_quantized_inputs(self, convert):
        module, images = networks.settled(torch_forms.Stubbed()), torch.randn(2, 4, 8, 8)
        groups = [torch_forms.Stubbed.GROUPS] if convert is torch_forms.converted else []
        result = profile([module, convert(module, *groups, images)], [images], "block")
        in_float, in_int8 = result.tables["lengths"]
        assert (in_float["input_bytes"], in_int8["input_bytes"]) == (4 * 512, 512)
        assert 2 * 144 < in_int8["weight_bytes"] < 4 * 144

    def test_a_cache_and_an_in_place_input_are_fresh_for_every_call(self):
        seen = []

        class Cache:
            def __init__(self, keys):
                self.keys = keys

        class Step(nn.Module):
            def forward(self, pair, nothing, lock, *, cache):
                assert (nothing, pair[0] is pair[1], lock.locked()) == (None, True, False)
                seen.append((len(cache.keys), float(pair[0].sum())))
                cache.keys = torch.cat([cache.keys, pair[0].add_(1)])
                return cache.keys

        def forward(self, x):
            return self.step((x, x), None, threading.Lock(), cache=Cache(torch.ones(3, 10)))

        result = profile(networks.Forward(forward, step=Step()), [torch.ones(2, 10)], "step")
        assert set(seen) == {(3, 20.0)}
        found = row(result, "lengths")
        assert (found["input_bytes"], found["activation_bytes"]) == (80 + 120, 200)
        assert (found["runs"], found["sequence_length"]) == (3, None)

    def test_it_can_be_called_in_inference_mode(self):
        with torch.inference_mode():
            result = profile(nn.Sequential(nn.ReLU(inplace=True)), [torch.ones(2, 3)], "0")
        assert row(result, "lengths")["peak_bytes"] == 24

    @pytest.mark.slow
    def test_a_module_called_twice(self):
        module = networks.Forward(
            lambda self, x: self.act(self.act(x).repeat(1, 5)), act=nn.Tanh()
        ).eval()
        data = pipeline.load_data(torch.randn(2, 10))
        models = [module, to_graph(pipeline.load_model(module), data)]
        for call, size in enumerate((80, 400)):
            result = profile(models, data, "act", call=call)
            assert [item["activation_bytes"] for item in result.tables["lengths"]] == [size] * 2
        with pytest.raises(pipeline.InputError, match="called 2 time"):
            profile(models, data, "act", call=2)

    def test_a_graph_that_cannot_tell_the_calls_apart_says_so(self):
        twice = networks.Forward(
            lambda self, x: self.block(self.block(x)), block=nn.Sequential(nn.Tanh())
        )
        data = pipeline.load_data(torch.randn(2, 10))
        result = profile([twice, to_graph(pipeline.load_model(twice), data)], data, "block")
        assert row(result, "lengths", model="model0")["activation_bytes"] == 80
        untold = row(result, "lengths", model="model1")
        assert untold["activation_bytes"] is None
        assert re.search("'block'.*which call", untold["reason"])

    def test_attention_inside_a_fused_encoder_layer_is_reached(self):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        result = profile(layer, [torch.randn(2, 5, 8)], "self_attn", sequence_lengths=[50])
        found = row(result, "lengths")
        assert found["input_bytes"] == 2 * 50 * 8 * 4  # query, key and value are one tensor
        assert found["weight_bytes"] == 4 * (4 * 8 * 8 + 4 * 8)

    @pytest.mark.slow
    def test_an_export_of_one_length_says_how_to_get_others(self):
        fixed = to_onnx(pipeline.load_model(Net().eval()), sequences(8))
        models = {"float": Limited(), "onnx": fixed}
        result = profile(models, sequence_lengths=[8, 1024])
        reasons = [item["reason"] or "" for item in result.tables["lengths"]]
        assert ["data.max_length=null" in reason for reason in reasons] == [0, 0, 0, 1]
        assert list(map(bool, reasons)) == [0, 1, 0, 1]

    def test_the_users_names_apply(self):
        renamed = pipeline.load_model(Net(), names={"attention": "mixer"})
        assert row(profile(renamed, module="mixer"), "lengths")["weight_bytes"] == 64


@pytest.mark.parametrize("form", ["float", "graph", "onnx"])
@pytest.mark.parametrize(
    ("given", "meant"), [("atention", "attention"), ("query", "attention.query")]
)
def test_a_misspelt_module(attention_forms, form, given, meant):
    with pytest.raises(pipeline.InputError, match=f"module '{given}'[^']*'{meant}'"):
        profile(attention_forms[form], module=given)


def test_a_layer_that_is_fused_with_another_is_refused(forms, held_out):
    steps = forms.fused.layer_graph(held_out.first()).steps.values()
    first, second = next(step.members for step in steps if len(step.members) > 1)[:2]
    with pytest.raises(pipeline.InputError, match=f"fused with '{second.layer}'"):
        profile(forms.fused, held_out, first.layer)


def test_the_exponent_is_the_slope_on_a_log_scale():
    assert exponent([(n, 3 * n**2) for n in (2, 5, 11)]) == pytest.approx(2)
    assert exponent([(2, 7), (4, None), (8, 14)]) == pytest.approx(0.5)
    assert exponent([(2, 7), (4, 0)]) is None


def test_tokens_and_their_mask_are_cut_or_repeated_together():
    given = {"ids": torch.tensor([[5, 6, 7]]), "mask": torch.tensor([[1, 1, 0]])}
    data = pipeline.load_data([given | {"style": torch.ones(1, 2)}])
    axes = sequence_axes(data, None)
    longer, shorter = (at_length(data.first(), axes, n).inputs for n in (5, 2))
    assert [t.tolist() for t in longer] == [[[5, 6, 7, 5, 6]], [[1, 1, 0, 1, 1]], [[1, 1]]]
    assert shorter[0].tolist() == [[5, 6]]


def test_sequence_axes_can_be_given_and_are_checked():
    data = pipeline.load_data([{"x": torch.ones(1, 3, 4, 5), "mask": torch.ones(1, 5, 5)}])
    assert sequence_axes(data, {"x": -1, 1: [1, 2]}) == ((3,), (1, 2))
    assert sequence_axes(data, 3) == ((3,), ())
    refusals = [(None, "cannot tell"), (0, "0 is the batch"), (4, "axis 4 cannot"), ({}, "no axis")]
    for option, words in [*refusals, ({"masks": 1}, "Did you mean 'mask'")]:
        with pytest.raises(pipeline.InputError, match=words):
            sequence_axes(data, option)


@pytest.mark.cuda
def test_plain_attention_on_cuda():
    result = profile(Net(), sequence_lengths=[64, 128], device="cuda")
    for length in (64, 128):
        found = row(result, "lengths", sequence_length=length, device="cuda")
        assert found["activation_bytes"] == 2 * 2 * length * length * 4 + 2 * length * WIDTH * 4
        assert found["median_ms"] > 0
