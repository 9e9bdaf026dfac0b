"""The sweep over all three runtimes, for real, on a narrow net for the digits."""

import numpy as np
import pytest

RUNTIMES = "onnxruntime", "openvino", "executorch"
REPORT = "quantize/v0001"


def test_it_ends_with_every_file_measured_against_one_baseline(workplace):
    swept = f"runtime={','.join(RUNTIMES)}"
    small = "model.factory.width=8", "model.train.epochs=3", "++stages.eval_data.limit=96"

    done = workplace.run("-m", "+experiment=quantize", swept, *small, "threads=1")

    folder, compared = workplace.folder / "outputs" / REPORT, f"{REPORT}/comparisons/0"
    rows = workplace.read(f"{REPORT}/sweep.json")["tables"]["runtimes"]
    models = "float_onnx", "quantized"
    assert [(it["runtime"], it["model"]) for it in rows] == [
        (r, m) for r in RUNTIMES for m in models
    ]
    assert [it["file_bytes"] for it in rows] == [
        (folder / it["file"]).stat().st_size for it in rows
    ]
    assert rows[-1]["file"] == "jobs/2/stages/quantized/model.pte"
    assert min(it["agreement"] for it in rows) > 0.9

    scores, timings = (
        workplace.table(compared, *it) for it in (("scores",) * 2, ("timing", "timings"))
    )
    assert {(it["reference"], it["samples"]) for it in scores.values()} == {("job0_float_onnx", 96)}
    assert {(it["batch_size"], it["threads"], it["isolated"]) for it in timings.values()} == {
        (1, 1, True)
    }
    calls = workplace.read(f"{compared}/stages/timing/result.json")["tables"]["samples"]
    ms = {name: np.median([it["ms"] for it in calls if it["model"] == name]) for name in timings}
    for row in rows[1:]:
        name, own = f"job{row['job']}_{row['model']}", f"job{row['job']}_float_onnx"
        assert scores[name]["runtime"] == timings[name]["runtime"] == row["runtime"]
        assert row["common_speedup"] == pytest.approx(ms["job0_float_onnx"] / ms[name])
        assert row["speedup"] == (None if name == own else pytest.approx(ms[own] / ms[name]))

    manifest = workplace.read(f"{REPORT}/manifest.json")
    (choice,) = manifest["choices"]  # which it is, and whether there is one, is up to the machine
    assert (len(manifest["jobs"]), choice["jobs"]) == (3, [0, 1, 2])
    assert sorted(it.name for it in (folder / "jobs").glob("[0-9]")) == ["0", "1", "2"]
    assert choice["reason"] in " ".join(done.stdout.split())
    assert sum(line.startswith("job  runtime") for line in done.stdout.splitlines()) == 1
    for number, runtime in enumerate(RUNTIMES):
        packages = workplace.read(f"{REPORT}/jobs/{number}/manifest.json")["environment"][
            "packages"
        ]
        assert packages.keys() & set(RUNTIMES) == {"onnxruntime", runtime}
