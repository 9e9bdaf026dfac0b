"""The `runtime` group, with a runtime in the user's own folder."""

import pytest
import torch
from torch import nn

from tests import onnx_tools

MY_RUNTIME = """
from onnx.reference import ReferenceEvaluator
from pipeline.runtimes import FileRuntime

class Reference(FileRuntime):
    def load(self, file, device="cpu", threads=None):
        evaluator = ReferenceEvaluator(file.proto)
        return lambda inputs: evaluator.run(None, inputs)
"""


@pytest.mark.slow
def test_it_runs_every_file_that_names_no_runtime_of_its_own(workplace):
    (workplace.folder / "my_runtime.py").write_text(MY_RUNTIME)
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 4)).eval()
    onnx_tools.export(module, {"x": torch.ones(2, 3, 8, 8)}, workplace.folder / "m.onnx")

    workplace.run(
        "+experiment=compare",
        "models=[{id:ort,path:m.onnx,runtime:onnxruntime},{id:own,path:m.onnx}]",
        *("data=custom", "data.path=x.npz", "data.label=y", "runtime.name=my_runtime.Reference"),
        "++stages.timing.runs=2",
    )

    for stage, table in ("scores", "scores"), ("timing", "timings"):
        found = workplace.table("compare/v0001", stage, table)
        assert [found[name]["runtime"] for name in ("ort", "own")] == ["onnxruntime", "Reference"]
    assert list(workplace.table("compare/v0001", "execution", "kernels")) == ["ort"]
    assert list(workplace.table("compare/v0001", "ops", "not_profiled")) == ["own"]
