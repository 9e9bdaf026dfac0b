"""The config of the run that ends a sweep over runtimes."""

from pipeline.cli.sweep.comparison import comparison_config
from pipeline.dag.check import check
from pipeline.report.store.files import read_report
from tests.report.made_up import latency, made, timing, write

STAGES = {
    "float": {"kind": "load_model", "factory": "torch.nn.Identity"},
    "samples": {"kind": "load_data", "factory": "torch.ones"},
    "float_onnx": {"kind": "export_onnx", "model": "float", "data": "samples"},
    "onnx": {"kind": "quantize", "model": "float_onnx", "data": "samples"},
    "timing": {
        "kind": "latency",
        "models": ["float", "float_onnx", "onnx"],
        "data": "samples",
        "runs": 7,
    },
}


def job(folder, runtime, ran_on, **more):
    results = {
        "float": made("load_model", "float", "eager"),
        "float_onnx": made("export_onnx", "float", file="model.onnx", **more),
        "onnx": made("quantize", file="model.onnx", **more),
        "timing": latency(*(timing(it, 1, runtime=ran_on) for it in ("float_onnx", "onnx"))),
    }
    needs = {"timing": STAGES["timing"]["models"], "onnx": ["float_onnx"], "float_onnx": ["float"]}
    return read_report(write(folder, {"runtime": runtime}, manifest={"needs": needs}, **results))


def stages_for(*jobs):
    return comparison_config(check({"name": "x", "stages": STAGES}), dict(enumerate(jobs)))[
        "stages"
    ]


def test_each_file_keeps_the_runtime_that_ran_it_and_onnxruntimes_float_leads(tmp_path):
    own = {"name": "openvino", "precision": "bf16"}

    stages = stages_for(
        job(tmp_path / "0", own, "openvino"),
        job(tmp_path / "1", {"name": "executorch"}, "onnxruntime"),  # which cannot take ONNX
    )

    models = ["job1_float_onnx", "job0_float_onnx", "job1_onnx", "job0_onnx"]
    assert stages["timing"] == STAGES["timing"] | {"models": models}
    assert [stages[it]["runtime"] for it in models] == [{"name": "onnxruntime"}, own] * 2
    assert stages["job0_onnx"]["path"] == str(tmp_path / "0/stages/onnx/model.onnx")
    assert not {"float_onnx", "onnx"} & stages.keys()


def test_a_detectors_networks_follow_the_module_that_they_were_cut_from(tmp_path):
    stages = stages_for(job(tmp_path, {"name": "openvino"}, "openvino", cut="after head"))

    assert stages["timing"]["models"] == ["float", "job0_float_onnx", "job0_onnx"]
