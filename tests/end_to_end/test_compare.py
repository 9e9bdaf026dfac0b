"""`+experiment=compare`, on models that exist already."""

import numpy as np
import pytest
import torch
from torch import nn

DATA = ["data=custom", "data.path=x.npz", "data.label=y"]


def trained(workplace):
    code = {}
    exec((workplace.folder / "my_net.py").read_text(), code)
    with pytest.warns(UserWarning):
        module = code["build"]().eval()
    module.load_state_dict(torch.load(workplace.folder / "best.pt"))
    return module


def test_a_checkpoint_against_a_renamed_pickle_and_a_rerun_of_the_saved_config(workplace):
    # Half of the last layer's weights and bias give half the output: 20·log10(2) dB.
    halved = trained(workplace)
    for parameter in halved[5].parameters():
        parameter.data /= 2
    torch.save(nn.Sequential(halved), workplace.folder / "drift.pt")
    models = "models=[{factory:my_net.build,path:best.pt},{path:drift.pt,trust_pickle:true}]"
    options = ["++stages.drift_model.names=[[0,'']]", "~stages.timing", "~stages.placement"]

    done = workplace.run("+experiment=compare", models, *DATA, *options)
    workplace.run("--config-dir", "outputs/compare/v0001", "--config-name", "config")

    first, again = (workplace.table(f"compare/{v}", "scores", "scores") for v in ("v0001", "v0002"))
    assert first == again
    assert (first["best"]["accuracy"], first["best"]["samples"]) == (1, 120)
    assert first["drift_model"]["sqnr_db"] == pytest.approx(20 * np.log10(2))
    diverging = [f["layer"] for f in workplace.alarms("compare/v0001") if f["code"] == "divergence"]
    assert diverging == ["5"]
    assert "output SQNR 6.0 dB" in done.stdout


CONVERTED = """
import numpy as np, torch
from torch.ao import quantization
import my_net

def int8():
    module = my_net.build().eval()
    module.load_state_dict(torch.load("best.pt"))
    module = quantization.QuantWrapper(quantization.fuse_modules(module, ["0", "1", "2"]))
    module.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    prepared = quantization.prepare(module)
    prepared(torch.from_numpy(np.load("x.npz")["x"]))
    return quantization.convert(prepared)
"""


def test_a_mix_of_forms_gets_the_full_report(workplace):
    (workplace.folder / "converted.py").write_text(CONVERTED)
    module, images = trained(workplace), torch.zeros(2, 3, 8, 8)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(module, (images,), workplace.folder / "float.onnx", **options)
    models = "models=[float.onnx,{factory:converted.int8}]"

    workplace.run("+experiment=compare", models, *DATA, "++stages.timing.runs=5")

    stages = workplace.read("compare/v0001/manifest.json")["stages"].values()
    assert {stage["kind"] for stage in stages if stage["status"] == "ok"} >= {
        *("check_shared", "check_fused", "check_quantizers", "featuremap_stats", "evaluate"),
        *("featuremap_similarity", "compare_weights", "deploy_device", "latency"),
    }
    placement = workplace.read("compare/v0001/stages/placement/result.json")
    assert {row["model"] for row in placement["tables"]["placement"]} == {"float"}
    assert [f["model"] for f in placement["findings"] if f["code"] == "not_placed"] == ["int8"]
