"""Real kernels against the simulation. Faults are planted in what a runtime loads, so that they
are there on any processor."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import pipeline
from pipeline.models.onnx.model import OnnxModel
from pipeline.runtimes.openvino.runtime import OpenVino
from tests.helpers import alarms, findings, row, rows
from tests.qdq_graphs import layer

WIDTH = 64
SAMPLES = torch.randn(8, 16, WIDTH, generator=torch.Generator().manual_seed(0))


def chain(depth, scale=1 / 32):
    """Products with rotations of seven bits, each with a bias and rounded."""
    random, nodes, last = np.random.default_rng(0), [], "x"
    stored = {"scale": np.float32(scale), "zero": np.uint8(128)}
    stored |= {"unit": np.float32(1 / 101), "none": np.int8(0)}  # odd, so that no sum is a tie

    def add(op, inputs, name):
        nodes.append(helper.make_node(op, inputs, [name], name))
        return name

    def rounded(name):
        levels = add("QuantizeLinear", [name, "scale", "zero"], f"{name}_q")
        return add("DequantizeLinear", [levels, "scale", "zero"], f"{name}_dq")

    for n in range(depth):
        rotation = np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0]
        stored[f"w{n}"] = (101 * rotation).round().clip(-63, 63).astype(np.int8)
        weight = add("DequantizeLinear", [f"w{n}", "unit", "none"], f"w{n}_dq")
        last = add("MatMul", [rounded(last), weight], f"fc{n}")
    x, y = (helper.make_tensor_value_info(n, 1, ["N", 16, WIDTH]) for n in ("x", last))
    tensors = [numpy_helper.from_array(np.asarray(it), name) for name, it in stored.items()]
    graph = helper.make_graph(nodes, "chain", [x], [y], tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


@dataclass(frozen=True)
class Faulty(OpenVino):
    """It changes one stored tensor, always or only in a file that has no taps."""

    tensor: str = ""
    change: Any = None
    unless_tapped: bool = False

    def load(self, file, device="cpu", threads=None):
        proto = onnx.ModelProto()
        proto.CopyFrom(file.proto)
        for it in proto.graph.initializer:
            if it.name == self.tensor and not (self.unless_tapped and len(proto.graph.output) > 1):
                it.CopyFrom(
                    numpy_helper.from_array(self.change(numpy_helper.to_array(it)), it.name)
                )
        return super().load(replace(file, proto=proto), device, threads)


def checked(proto, runtime, data=SAMPLES, **options):
    return pipeline.kernels({"m": OnnxModel(proto).with_runtime(runtime)}, data, **options)


def lose_a_channel(weight):
    return weight * (np.arange(WIDTH) > 0).astype(np.int8)


def test_sound_kernels_agree_in_each_layer():
    result = checked(chain(3), OpenVino())

    assert row(result, "simulation")["layers_checked"] == 4  # with the input's rounding
    assert all(it["max_steps"] < 1.01 for it in rows(result, "simulation_layers"))
    assert not alarms(result)


def test_a_wrong_kernel_is_named_and_those_after_it_are_not():
    result = checked(chain(3), Faulty(tensor="w1", change=lose_a_channel))

    assert [(it.code, it.layer) for it in alarms(result)] == [("runtime_mismatch", "fc1")]
    own = row(result, "simulation_layers", mismatch=True)
    assert own["differing_share"] == pytest.approx(1 / WIDTH, rel=0.05)
    assert own["sqnr_db"] == pytest.approx(10 * np.log10(WIDTH), abs=1.5)


def test_a_fault_that_taps_remove_is_still_raised():
    result = checked(chain(3), Faulty(tensor="w1", change=lose_a_channel, unless_tapped=True))

    assert row(result, "simulation")["mismatched_layers"] == 0
    assert [(it.code, it.layer) for it in alarms(result)] == [("runtime_mismatch", None)]


def test_roundings_that_snowball_are_explained_and_no_fault():
    nearly = Faulty(tensor="unit", change=lambda unit: unit * np.float32(1.001))

    result = checked(chain(12, scale=1 / 8), nearly)

    assert all(it["differing_share"] < 0.01 for it in rows(result, "simulation_layers"))
    assert row(result, "simulation")["sqnr_db"] < 25
    assert row(result, "simulation")["drift_db"] < 25
    assert [it.severity for it in findings(result, "rounding_drift")] == ["info"]
    assert not alarms(result)


@dataclass(frozen=True)
class Unaware(OpenVino):
    def inexact_kernels(self, model, data):
        return []


@pytest.mark.parametrize("runtime", [OpenVino(), Unaware()])
def test_saturation_is_raised_once_whether_or_not_the_runtime_knows_of_it(runtime):
    proto, data = layer("MatMul", weights=np.full((64, 8), 127), y=None), torch.full((3, 64), 255.0)
    real = OnnxModel(proto).with_runtime(runtime).run(pipeline.load_data(data).first())[""]
    saturates = bool(real[0, 0] != 64 * 255 * 127)

    result = checked(proto, runtime, data)

    assert row(result, "simulation_layers", layer="layer")["mismatch"] == saturates
    assert [(f.code, f.layer) for f in alarms(result)] == [
        ("runtime_mismatch", "layer")
    ] * saturates


def test_layers_that_were_not_checked_are_not_called_sound():
    result = checked(chain(3), Faulty(tensor="w1", change=lose_a_channel), by_layer=False)

    own = row(result, "simulation")
    assert (own["layers_checked"], own["mismatched_layers"]) == (None, None)
    assert [(it.code, it.layer) for it in alarms(result)] == [("runtime_mismatch", None)]


def test_nan_in_the_data_is_not_held_against_a_kernel():
    data = SAMPLES.clone()
    data[0, 0, 0] = torch.nan

    result = checked(chain(2), OpenVino(), data)

    assert row(result, "simulation")["samples"] == 6
    assert not alarms(result)


def test_ties_in_an_input_that_a_layer_rounds_itself_are_no_mismatch():
    """Its float input is an output too. A step of that is 20 of the layer's own."""
    proto = layer("MatMul", weights=20 * np.eye(8), scales=(1.0, 1.0, 1.0))
    proto.graph.node[0].input[0] = "size"
    proto.graph.node.insert(0, helper.make_node("Abs", ["x"], ["size"], "size"))
    proto.graph.output.append(helper.make_tensor_value_info("size", 1, None))
    data = torch.arange(64.0).reshape(8, 8) % 9
    data[0, 0] = 2.5  # to the even 2, but to 3 with a scale that is the least bit lower
    other_way = Faulty(tensor="x_scale", change=lambda scale: scale * np.float32(1 - 1e-6))

    result = checked(proto, other_way, data)

    assert row(result, "simulation_layers", layer="layer")["max_steps"] == pytest.approx(20)
    assert row(result, "simulation")["mismatched_layers"] == 0


def test_drift_between_tapped_and_untouched_runs_is_only_noted():
    """The model's own rounding noise is as large as the gap that the taps make."""
    nearly = Faulty(tensor="unit", change=lambda unit: unit * np.float32(1.001), unless_tapped=True)
    models = {"fine": OnnxModel(chain(12)), "coarse": OnnxModel(chain(12, scale=1 / 4))}
    models["coarse"] = models["coarse"].with_runtime(nearly)

    result = pipeline.featuremap_similarity(models, SAMPLES, local=False)

    assert result.summary["tapped_against_untouched"]["coarse"]["sqnr_db"] < 20
    assert [it.severity for it in findings(result, "taps_change_output")] == ["info"]
