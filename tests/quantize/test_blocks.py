"""Weights in blocks: their rounding, the sweep that guides it, and the file that holds them."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import pipeline
from pipeline.core import configs
from pipeline.core.errors import InputError
from pipeline.quantize.algorithms.block_rounding import Moments, round_matrix
from pipeline.quantize.blocks import BlockScheme
from pipeline.quantize.calibration import Calibrator, calibrate
from pipeline.quantize.fusion import prepared
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.sweep import Sweep
from pipeline.shipping.source import float_source
from tests import language_models


def int4(**changes):
    return Recipe.model_validate(configs.merged(configs.read_entry("recipe", "int4"), changes))


def kl(expected, found):
    expected, found = expected.log_softmax(-1), found.log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def nodes_of(model, op_type):
    return [node for node in model.proto.graph.node if node.op_type == op_type]


def attribute(node, name):
    return next(it.i for it in node.attribute if it.name == name)


class TestRounding:
    def test_a_symmetric_block_gives_its_peak_the_spare_level(self):
        row = torch.tensor([[8.0, -6.6, 0.4, 3.0] + [0.0] * 12])

        blocks = round_matrix(row, BlockScheme(4, 16, symmetric=True), None)

        # The scale is -1, so the levels are 8 minus each weight: 0, 15, 8 and 5.
        assert blocks.levels.flatten()[:2].tolist() == [0 + 15 * 16, 8 + 5 * 16]
        assert blocks.matrix()[0, :4].tolist() == pytest.approx([8, -7, 0, 3])

    def test_an_asymmetric_block_spans_its_own_range(self):
        row = torch.tensor([[-3.0, 12.0, 4.4, 0.6] + [0.0] * 12])

        blocks = round_matrix(row, BlockScheme(4, 16, symmetric=False), None)

        assert blocks.zero_points.tolist() == [[3]]
        assert blocks.matrix()[0, :4].tolist() == pytest.approx([-3, 12, 4, 1])

    @pytest.mark.parametrize("symmetric", [True, False])
    def test_zeros_stay_zeros_beside_a_huge_block(self, symmetric):
        matrix = torch.zeros(2, 32)
        matrix[1, 0] = 1e6
        moments = Moments(torch.zeros(32, 32), 0, [(matrix, torch.ones(2))])

        found = round_matrix(matrix, BlockScheme(4, 16, symmetric, True, True, "auto"), moments)

        assert found.matrix().flatten().tolist() == pytest.approx(matrix.flatten().tolist(), 0.02)

    @pytest.mark.parametrize("symmetric", [True, False])
    @pytest.mark.parametrize(
        ("method", "most"),
        [({"scale_search": True}, 0.6), ({"equalize": "auto"}, 0.4), ({"gptq": True}, 0.7)],
    )
    def test_each_method_lowers_the_error_on_other_inputs(self, method, most, symmetric):
        """The inputs go together, and every sixteenth is 20 times as strong."""
        draw = torch.Generator().manual_seed(0)
        shared = torch.randn(4096, 8, generator=draw) @ torch.randn(8, 128, generator=draw)
        inputs = shared + torch.randn(4096, 128, generator=draw)
        inputs[:, ::16] *= 20
        (fit, other), matrix = inputs.chunk(2), torch.randn(64, 128, generator=draw)
        moments = Moments(fit.T @ fit, len(fit), [(matrix, torch.ones(64))])

        def error(**methods):
            blocks = round_matrix(matrix, BlockScheme(4, 32, symmetric, **methods), moments)
            return (other @ (blocks.matrix() - matrix).T).square().sum()

        assert error(**method) < most * error()


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def decoder(request):
    module = getattr(language_models, request.param)()
    data = pipeline.load_data(language_models.tokens(32))
    exported = float_source(pipeline.load_model(module), data)
    return module, Calibrator(prepared(exported, data), data)


def test_the_sweep_gives_the_gradients_of_plain_torch(decoder):
    module, calibrator = decoder
    sim, statistics, batch = calibrator.sim, calibrator.statistics, calibrator.data.first()
    modules, seen = dict(module.named_modules()), {}

    def keep(part, given, result):
        result.retain_grad()
        seen[part] = given[0], result

    hooks = [modules[op.covers[0]].register_forward_hook(keep) for op in sim.products]
    outputs = {"logits": module(batch.inputs[0]).logits}
    statistics.task.probe(outputs, batch, torch.Generator().manual_seed(0))[0].backward()
    for hook in hooks:
        hook.remove()

    sweep = Sweep(sim, sim.products, [batch], statistics.task, statistics.shapes, "")
    blocks = [block.signals(0) for block in sweep]

    assert len(blocks) > 1 and sum(map(len, blocks)) == len(seen) and not sweep.underivable
    for op, (inputs, gradients) in (item for block in blocks for item in block.items()):
        given, result = seen[modules[op.covers[0]]]
        assert torch.allclose(inputs, given.flatten(0, 1), atol=1e-4)
        assert torch.allclose(gradients, result.grad.flatten(0, 1), atol=1e-4)


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_file_computes_what_torch_does_with_its_stored_levels(decoder, symmetric):
    """The weights are unpacked here by the operator's own definition."""
    module, calibrator = decoder
    wide = [{"match": "*.1.mlp.*", "weights": {"bits": 8}}]
    made = calibrator.calibrate(int4(weights={"symmetric": symmetric}, overrides=wide))
    graph, rounded = made.proto.graph, copy.deepcopy(module)
    stored = {it.name: numpy_helper.to_array(it) for it in graph.initializer}
    writers = {node.output[0]: node for node in graph.node}

    def sources(name):
        if name in stored:
            return [stored[name]]
        return [array for given in writers[name].input for array in sources(given)]

    def levels(array, bits):
        parts = [array] if bits == 8 else [array & 15, array >> 4]
        return np.stack(parts, -1).reshape(len(array), -1).astype("f4")

    def matrix(node, weight, factors):
        bits, size = attribute(node, "bits"), attribute(node, "block_size")
        codes, units = sources(node.input[2])
        zeros = 2 ** (bits - 1) if symmetric else levels(stored[node.input[3]], bits)
        zeros = zeros if symmetric else zeros[:, : codes.shape[1]].repeat(size, 1)
        steps = levels(sources(weight)[0], bits) - zeros
        return torch.from_numpy(steps * (codes * units).repeat(size, 1) * factors)

    for node in nodes_of(made, "MatMulNBits"):
        before = writers[node.input[0]]
        factors = stored.get(before.input[1], 1) if before.op_type == "Mul" else 1
        layer = rounded.get_submodule(".".join(node.name.split("/")[1:-1]))
        values = matrix(node, node.input[1], factors)
        layer.weight.data.copy_(values if isinstance(layer, nn.Linear) else values.T)
    for node in (it for it in nodes_of(made, "GatherBlockQuantized") if "wpe" in it.name):
        rounded.transformer.wpe.weight.data.copy_(matrix(node, node.input[0], 1))
    batch = pipeline.load_data(language_models.tokens(seed=1)).first()
    expected, exact = (it(batch.inputs[0]).logits.detach() for it in (rounded, module))

    for level in ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        session = onnxruntime.InferenceSession(made.proto.SerializeToString(), options)
        (found,) = session.run(["logits"], made.feed(batch))
        # What is left is the kernels' rounding of their inputs to 8 bits.
        assert kl(expected, torch.from_numpy(found)) < kl(exact, expected) / 20
    assert {attribute(it, "accuracy_level") for it in nodes_of(made, "MatMulNBits")} == {4}
    assert {attribute(it, "bits") for it in nodes_of(made, "MatMulNBits")} == {4, 8}


def test_a_tied_matrix_is_stored_once_and_a_weight_takes_under_five_bits(decoder):
    module, calibrator = decoder

    made = calibrator.calibrate(int4(activations={"equalize": 0}))

    matrices = [it for it in module.parameters() if it.ndim == 2]
    vectors = sum(4 * it.numel() for it in module.parameters() if it.ndim == 1)
    rows = sum(max(it.shape) for it in matrices)
    # Half a byte for each weight, one for each block of 32, and four for each row.
    least = vectors + sum(it.numel() // 2 + it.numel() // 32 for it in matrices)
    assert least < made.size_bytes() < least + 4 * rows + 600


def test_the_predicted_kl_is_near_the_measured_one():
    module, other = (
        language_models.llama(tie_word_embeddings=False),
        language_models.tokens(64, seed=1),
    )

    result = pipeline.quantize(module, language_models.tokens(64), recipe="int4")

    found = result.model.run(pipeline.load_data(other, batch_size=64).first())["logits"]
    rows = result.tables["precisions"]
    predicted, plain = (sum(it[n] for it in rows) for n in ("predicted_kl", "predicted_kl_nearest"))
    assert kl(module(**other).logits.detach(), found) == pytest.approx(predicted, rel=0.2)
    assert predicted < plain and len(rows) == 2 * 7 + 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.odd = nn.Conv2d(3, 5, 2), nn.Linear(45, 48)
        self.narrow, self.twice = nn.Linear(48, 64), nn.Linear(64, 64)

    def forward(self, x):
        x = self.narrow(self.odd(self.conv(x).flatten(1)))
        return self.twice(self.twice(x).tanh())


def test_other_layers_get_smaller_blocks_or_eight_bits():
    torch.manual_seed(0)
    module, samples = Mixed().eval(), torch.randn(48, 3, 4, 4)

    result = pipeline.quantize(module, samples, recipe="int4")

    onnx.checker.check_model(result.model.proto)
    rows = {it["layer"]: (it["bits"], it["block_size"]) for it in result.tables["precisions"]}
    assert rows == {"narrow": (4, 16), "twice": (4, 32)}
    weights, expected = result.model.weights(), module(samples).detach()
    assert [weights[f"{it}.weight"].qparams.bits for it in ("conv", "odd")] == [8, 8]
    assert [tuple(it.dims) for it in result.model.proto.graph.initializer].count((64, 32)) == 1
    (found,) = result.model.run(pipeline.load_data(samples, batch_size=48).first()).values()
    assert (found - expected).norm() < 0.15 * expected.norm()


def two_linears(*ending, dtype="float", result="float"):
    """`ending` makes y of z."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g ({dtype}[n, 64] x) => ({result} y) '
        f"{{ h = MatMul(x, a) r = Tanh(h) z = MatMul(r, b) {' '.join(ending)} }}"
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    draw, kind = np.random.default_rng(0), "f4" if dtype == "float" else "f2"
    for name in "ab":
        weight = draw.normal(0, 0.1, (64, 64)).astype(kind)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model, torch.from_numpy(draw.normal(size=(256, 64)).astype(kind))


def test_the_noise_of_a_float16_file_is_predicted():
    model, samples = two_linears("y = Identity(z)", dtype="float16", result="float16")

    result = pipeline.quantize(model, samples, recipe="int4")

    batch = pipeline.load_data(samples, batch_size=256).first()
    want, got = (it.run(batch)[""].float() for it in (pipeline.load_model(model), result.model))
    noise = float((got - want).square().sum() / want.square().sum())
    assert result.summary["predicted_noise"] == pytest.approx(noise, rel=0.5)


def test_a_float16_file_is_ranked_by_its_weights():
    model, samples = two_linears("y = Identity(z)", dtype="float16", result="float16")
    other = copy.deepcopy(model)
    last = other.graph.initializer[1]
    last.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(last) * np.float16(1.1), "b"))

    worst = pipeline.sensitivity([model, other], samples).tables["layers"][0]

    assert worst["sqnr_db"] == pytest.approx(20, abs=0.2)  # the output is off by a tenth


@pytest.mark.parametrize(("last", "kind"), [("ArgMax <axis=1>", "int64"), ("Hardmax", "float")])
def test_nothing_is_predicted_of_an_output_without_a_gradient(last, kind):
    result = pipeline.quantize(*two_linears(f"y = {last}(z)", result=kind), recipe="int4")

    assert result.summary["predicted_noise"] is None and "sizes" not in result.tables


def test_a_layer_in_blocks_is_advised_8_bits_and_gains_what_was_said():
    model, samples = two_linears("y = Identity(z)")
    made = pipeline.quantize(model, samples, recipe="int4").model

    advice = pipeline.sensitivity([model, made], samples).tables["advice"][0]

    assert advice["override"]["weights"] == {"bits": 8}
    wider = pipeline.quantize(model, samples, recipe=int4(overrides=[advice["override"]])).model
    (found,) = pipeline.sensitivity([model, wider], samples).summary["models"].values()
    assert found["sqnr_db"] == pytest.approx(advice["sqnr_after_db"], abs=0.3)


def test_a_files_own_batch_norm_is_not_taken_for_wrong_weights():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n, 2] x) => (float[n, 2] y) '
        "<float[2, 2] w = {1, 0.3, -0.7, 1}, float[2] s = {3, 5}, float[2] b = {1, 2}> "
        "{ h = Gemm(x, w, b) y = BatchNormalization(h, s, b, b, b) }"
    )
    samples = torch.randn(32, 2, generator=torch.Generator().manual_seed(0))
    made = pipeline.quantize(model, samples, recipe="weights_only").model

    result = pipeline.sensitivity([model, made], samples)

    (whole,) = result.summary["models"].values()  # it has no other layer
    assert result.tables["layers"][0]["sqnr_db"] == pytest.approx(whole["sqnr_db"], abs=0.5)


def test_a_torch_graph_cannot_hold_blocks():
    with pytest.raises(InputError, match="block_size"):
        calibrate(
            pipeline.load_model(nn.Linear(32, 4)), pipeline.load_data(torch.ones(4, 32)), int4()
        )
