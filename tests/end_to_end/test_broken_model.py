"""A model that cannot run fails its own stages, and no others."""

CODE = """
import torch
import torch.ao.quantization as legacy
from torch import nn

class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.conv(x) + x

def converted():
    module = legacy.QuantWrapper(nn.Sequential(Residual())).eval()
    module.qconfig = legacy.default_qconfig
    return legacy.convert(legacy.prepare(module))
"""
EXPERIMENT = """# @package _global_
name: mine
stages:
  float: {kind: load_model, factory: my_net.build}
  broken: {kind: load_model, factory: plus.converted}
  data: {kind: load_data, path: x.npz, label: y, limit: 8}
  first: {kind: check_shared, models: [broken], data: data}
  second: {kind: check_shared, models: [float], data: data}
"""


def test_a_plain_plus_on_quantized_tensors_fails_one_stage(workplace):
    (workplace.folder / "plus.py").write_text(CODE)
    (workplace.folder / "own" / "experiment").mkdir(parents=True)
    (workplace.folder / "own" / "experiment" / "mine.yaml").write_text(EXPERIMENT)

    workplace.run("--config-dir", "own", "+experiment=mine", expect=1)

    stages = workplace.read("mine/v0001/manifest.json")["stages"]
    assert (stages["first"]["status"], stages["second"]["status"]) == ("failed", "ok")
    assert "module.0 (Residual)" in stages["first"]["reason"]
    assert "plus.py:12: return self.conv(x) + x" in stages["first"]["reason"]
