"""Small stored reports, written by hand and with no pages, for the tests of versions."""

import json
from pathlib import Path

import yaml

from pipeline.core.results import Result
from pipeline.report.store import files as store
from pipeline.report.store.manifest import JobRecord, Manifest, StageRecord
from pipeline.report.store.migration import migrate_result

HOSTILE = '=1+1 <img src=x onerror="alert(1)"> | [red]*x* \x1b[2J\x00'
STORED = Path(__file__).parent / "stored"
FORMAT_1 = STORED / "tiny" / "v0001"


def made(kind, precision="quantized", form="onnx", size=1000, **more):
    summary = {"precision": precision, "form": form, "size_bytes": size, "file_bytes": size}
    return Result(kind=kind, summary=summary | more)


def score(model, accuracy=0.9, agreement=0.98, sqnr_db=30.0, **more):
    own = {"accuracy": accuracy, "agreement": agreement, "sqnr_db": sqnr_db, "size_bytes": 1000}
    state = "identical" if sqnr_db is None else "ok"
    shared = {"reference": "float", "state": state, "samples": 300, "device": "cpu"}
    return {"model": model, **own, **shared, **more}


def scores(*others, **of_onnx):
    rows = [score("float", 0.91, 1.0, None, size_bytes=4000), *others, score("onnx", **of_onnx)]
    return Result(kind="evaluate", summary={"samples": 300}, tables={"scores": rows})


def with_boxes(sqnr_db, state="ok"):
    """Scores of a model that has a second output."""
    result = scores()
    row = {"model": "onnx", "reference": "float", "output": "boxes"}
    result.tables["other_outputs"] = [row | {"sqnr_db": sqnr_db, "state": state}]
    return result


def timing(model, ms, reference_ms=None, spread=0.1, margin=0.05, **more):
    """Its fastest call takes 90% of the median, and its interval is ±`margin`."""
    row = {"model": model, "median_ms": ms, "min_ms": 0.9 * ms, "iqr_ms": spread * ms}
    row |= {"runtime": "onnxruntime", "device": "cpu", "threads": 1, "batch_size": 8}
    row |= {"hardware": "Xeon", "simulated": False, "noise": None}
    if reference_ms:
        ratio = reference_ms / ms
        row |= {"reference": "float_onnx", "speedup": ratio}
        row |= {"speedup_low": ratio * (1 - margin), "speedup_high": ratio * (1 + margin)}
    return row | more


def latency(*rows, **tables):
    return Result(kind="latency", tables={"timings": list(rows), **tables})


def timings(ms=2.0, reference_ms=4.0, **of_both):
    return latency(
        timing("float_onnx", reference_ms, **of_both), timing("onnx", ms, reference_ms, **of_both)
    )


def placement(partitions=1, target="bpu", mac_share=1.0, **devices):
    rows = [{"model": "onnx", "layer": layer, "device": it} for layer, it in devices.items()]
    summary = {"partitions": {"onnx": partitions}, "mac_share": {"onnx": mac_share}}
    tables = {"placement": rows, "coverage": [{"model": "onnx"}]}
    return Result(kind="deploy_device", summary={"target": target, **summary}, tables=tables)


def kernels(quantized=None, **integer):
    rows = [
        {"model": "onnx", "layer": layer, "integer": it, "kernel": "QLinearConv" if it else "Conv"}
        for layer, it in integer.items()
    ]
    census = {"quantized_layers": quantized or len(rows), "integer_kernels": sum(integer.values())}
    return Result(kind="kernels", summary={"models": {"onnx": census}}, tables={"kernels": rows})


def drift(layers, output_db=30.0):
    """`layers` gives each one's own and accumulated SQNR."""
    shared = {"model": "onnx", "reference": "float", "state": "ok", "call": 0, "output": ""}
    rows = [
        shared | {"layer": layer, "local_sqnr_db": own, "sqnr_db": total}
        for layer, (own, total) in layers.items()
    ]
    tables = {"layers": rows, "outputs": [shared | {"sqnr_db": output_db}]}
    return Result(kind="featuremap_similarity", tables=tables)


def in_memory(results, folder=Path("mine/v0001"), **manifest):
    records = {key: StageRecord(kind=it.kind, status="ok") for key, it in results.items()}
    records |= manifest.pop("stages", {})
    fields = {"name": "mine", "status": "ok", "stages": records} | manifest
    manifest = Manifest(**fields)
    read = {stage: migrate_result(stage, it, manifest) for stage, it in results.items()}
    return store.Report(folder, manifest, read)


def write(folder, config=None, data=None, model=None, manifest=None, **results):
    """A run that scores, times and places `onnx`. A result replaces the usual one; None drops it.

    `data` and `model` are what the manifest's `inputs` say beside the factory.
    """
    usual = {
        "samples": Result(kind="load_data", summary={"shapes": {"x": [3]}}),
        "float": Result(kind="load_model"),
        "onnx": Result(kind="export_onnx"),
        "scores": scores(),
        "timing": timings(),
        "split": placement(),
    }
    results = {key: it for key, it in (usual | results).items() if it is not None}
    stages = {key: {"kind": it.kind, "data": "samples"} for key, it in results.items()}
    stages["samples"] = {"kind": "load_data", "split": "eval"}
    settings = {"seed": 0, "data": {"factory": "my.samples"}, "stages": stages} | (config or {})
    inputs = {
        "samples": {"factory": "my.samples", "path": None, **(data or {})},
        "float": {"factory": "my.net", "path": None, **(model or {})},
    }
    environment = {"processor": "Xeon", "cpus": 2, "packages": {"torch": "2.11"}}
    fields = {"inputs": inputs, "environment": environment} | (manifest or {})
    dump(folder / "manifest.json", in_memory(results, **fields).manifest)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    for stage, result in results.items():
        dump(folder / "stages" / stage / "result.json", result)
    return folder


def write_sweep(folder, jobs, shared=(), **manifest):
    """`jobs` gives, for each job's own overrides, what `write` takes."""
    records = []
    for number, (own, options) in enumerate(jobs.items()):
        overrides = [*shared, *own.split()]
        fields = {"overrides": overrides} | options.pop("manifest", {})
        write(folder / "jobs" / str(number), manifest=fields, **options)
        records.append(JobRecord(number=number, overrides=overrides, status="ok"))
    fields = {"name": "mine", "status": "ok", "jobs": records, "overrides": list(shared)}
    dump(folder / "manifest.json", Manifest(**fields | manifest))
    return folder


def dump(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schema": 1, **content.model_dump()}))


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
