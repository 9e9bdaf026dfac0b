"""`quantize`: from a float torch or ONNX model to a quantized ONNX model."""

from pathlib import Path
from typing import Any

from pipeline.analysis.kernels.fallback import kernel_summary
from pipeline.analysis.placement.deploy import deploy_device
from pipeline.core import configs, notebook, progress
from pipeline.core.configs.schemas import signature_with
from pipeline.core.errors import InputError
from pipeline.data.loading import as_data
from pipeline.data.splits import fixed_share
from pipeline.models.cut.pairing import cut_alike
from pipeline.models.loading import load_model
from pipeline.models.runtime_names import runtime_of
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import prepared
from pipeline.shipping.files import unused_folder, write_model
from pipeline.shipping.findings import calibration_findings
from pipeline.shipping.mix import Mix
from pipeline.shipping.options import MaxSize, RecipeOptions, with_entries
from pipeline.shipping.result import WithModel
from pipeline.shipping.source import float_source


class _Call(RecipeOptions):
    max_size_mb: MaxSize = None
    runtime: Any = None
    folder: str | Path | None = None
    name: str = "quantized"


@notebook.progress_bar()
def quantize(model: Any, data: Any, **keywords: Any) -> WithModel:
    """Quantize a float torch or ONNX model. The result's `.model` is the quantized model.

    It calibrates on all of `data`, and scores nothing. `recipe` is a name, the path of a YAML file
    or a mapping. `target`, `task` and `runtime` are like the root keys of a config. `name` is the
    model's name in findings.

    `.model.save(path)` writes the model alone. With a `folder`, the model, `recipe.yaml` and the
    tokenizer or preprocessing files are all written there. A folder that already has a model or a
    recipe is refused. No preprocessing files are written if `data` uses your own preprocessing
    function.
    """
    options = configs.parse(_Call, with_entries(keywords), "quantize", strict=False)
    name, recipe, source = options.name, options.recipe, load_model(model)
    runtime = runtime_of(options.runtime) if options.runtime else source.backend
    if options.target and not options.target.example and runtime.lowers_graphs:
        raise InputError(
            f"target {options.target.name} takes an ONNX file, which {runtime.name} does not "
            "make. Leave out either `target` or `runtime`."
        )
    folder = None if options.folder is None else unused_folder(options.folder)
    named, samples = cut_alike({name: source}, as_data(data, source))
    source = float_source(named[name], samples, options.runtime, recipe)
    samples = fixed_share(samples, recipe.calibration_share)
    progress.announce("preparing the graph")
    calibrator = Calibrator(prepared(source, samples), samples, options.task)
    if mix := Mix.of(calibrator, recipe):
        recipe = mix.fitted(options.max_size_mb)
    elif options.max_size_mb not in (None, "auto"):
        raise InputError(
            "max_size_mb chooses between 4 and 8 bits for each layer, so it needs weights in "
            "blocks: use recipe=int4. To search among int8 models, give the size to tune."
        )
    made = mix.model(recipe, check=True) if mix else calibrator.calibrate(recipe)
    progress.announce("checking the kernels")
    census, fallbacks = kernel_summary(name, made)
    placed = {}
    if (target := options.target) and not target.example:
        split = deploy_device({name: made}, samples, target=target, require_graph=False)
        placed = {key: split.summary[key] for key in ("target", "estimate", "note")}
        placed |= {key: split.summary[key].get(name) for key in ("partitions", "mac_share")}
        fallbacks += split.findings
    result = WithModel(
        kind="quantize",
        summary={
            **made.describe(),
            **census,
            **placed,
            **(mix.summary(recipe) if mix else {}),
            "samples": samples.samples,
            "recipe": recipe.to_mapping(),
            **write_model(made, recipe, samples, folder),
        },
        tables=mix.tables(recipe) if mix else {},
        findings=[*calibration_findings(name, samples), *fallbacks],
    )
    result._model = made
    return result


vars(quantize)["__signature__"] = signature_with(quantize, _Call)
