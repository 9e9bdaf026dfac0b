"""How much of two pretrained models pairs with the forms that other tools make of them."""

from __future__ import annotations

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from onnxruntime import quantization as ort
from subjects import data_folder
from torch import Tensor, nn
from torch.ao import quantization as torch_ao
from torch.ao.quantization import quantize_fx
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import pipeline
from pipeline.examples import sentences
from pipeline.models import hub

Inputs = dict[str, Tensor]
Forms = Iterator[tuple[str, Any]]

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES = 8


class Reader(ort.CalibrationDataReader):
    def __init__(self, inputs: Inputs) -> None:
        self._batches = iter([{name: tensor.numpy() for name, tensor in inputs.items()}])

    def get_next(self) -> Any:
        return next(self._batches, None)


class Logits(nn.Module):
    """The TorchScript exporter cannot call a transformers model by keyword."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def torch_forms(model: nn.Module, inputs: Inputs, can_trace: bool) -> Forms:
    arguments = tuple(inputs.values())
    yield "bfloat16", copy.deepcopy(model).bfloat16()
    yield "quantize_dynamic", torch_ao.quantize_dynamic(model)
    changed = copy.deepcopy(model)
    quantize_(changed, Int8DynamicActivationInt8WeightConfig())
    yield "torchao quantize_", changed
    if can_trace:
        mapping = torch_ao.get_default_qconfig_mapping()
        prepared = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, arguments)
        prepared(*arguments)
        yield "FX, converted", quantize_fx.convert_fx(prepared)
    quantizer = x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config()
    )
    graph = prepare_pt2e(torch.export.export(copy.deepcopy(model), arguments).module(), quantizer)
    graph(*arguments)
    yield "PT2E, X86InductorQuantizer", convert_pt2e(graph)


def onnx_forms(model: nn.Module, inputs: Inputs, folder: Path) -> Forms:
    static: dict[str, Any] = {
        "activation_type": ort.QuantType.QUInt8,
        "op_types_to_quantize": ["Conv", "Gemm", "MatMul", "Relu"],
        "per_channel": True,
        "reduce_range": True,
    }
    source, target = folder / "float.onnx", folder / "int8.onnx"
    for exporter in ("dynamo", "TorchScript"):
        options: dict[str, Any] = {"dynamo": exporter == "dynamo", "input_names": list(inputs)}
        torch.onnx.export(model, tuple(inputs.values()), source, verbose=False, **options)
        yield f"{exporter}, float", source
        for form in (ort.QuantFormat.QDQ, ort.QuantFormat.QOperator):
            ort.quantize_static(source, target, Reader(inputs), quant_format=form, **static)
            yield f"{exporter}, {form.name}", target
        ort.quantize_dynamic(source, target, weight_type=ort.QuantType.QUInt8)
        yield f"{exporter}, dynamic", target


def show(model: nn.Module, forms: Forms, inputs: Inputs) -> None:
    heavy = {path for path, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}
    for name, form in forms:
        result = pipeline.featuremap_similarity([model, form], inputs)
        measured = (row for row in result.tables["layers"] if row["samples"])
        paired = heavy & {layer for row in measured for layer in row["covers"]}
        alarms = [finding for finding in result.findings if finding.severity != "info"]
        print(
            f"  {name}: {len(paired)} of {len(heavy)} paired, "
            f"{len(result.tables['unmatched'])} other layers unmatched, "
            f"{result.tables['outputs'][0]['sqnr_db']:.1f} dB, {len(alarms)} alarms",
            flush=True,
        )


def two_batches(data: Any) -> list[Inputs]:
    """One to calibrate on, and one to measure on."""
    batches = list(data)[:2]
    return [dict(zip(batch.names or ["x"], batch.inputs, strict=True)) for batch in batches]


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    resnet, distilbert = hub.timm("resnet18.a1_in1k"), hub.huggingface(DISTILBERT)
    size: dict[str, Any] = {"batch_size": SAMPLES, "limit": 2 * SAMPLES}
    photos = pipeline.load_data(data_folder() / "imagenet", model=resnet, **size)
    texts = pipeline.load_data(
        sentences.reviews(), model=distilbert, label="sentiment", max_length=32, **size
    )
    for name, model, data in (
        ("ResNet-18", resnet, photos),
        ("DistilBERT", Logits(distilbert), texts),
    ):
        print(name)
        calibration, held_out = two_batches(data)
        show(model.eval(), torch_forms(model, calibration, can_trace=model is resnet), held_out)
        with tempfile.TemporaryDirectory() as folder:
            show(model, onnx_forms(model, calibration, Path(folder)), held_out)


if __name__ == "__main__":
    main()
