"""Running a graph: failures, seeds, gates, the log, and the user's own stages."""

import json
import logging
import os
import re
import sys
import weakref

import pytest
import torch

import pipeline
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.report.store.files import read_report
from tests import networks

HERE = "tests.dag.test_runner"
NET = {"kind": "load_model", "factory": "tests.networks.residual"}
SAMPLES = {"kind": "load_data", "factory": "tests.networks.images"}
WATCHED = []


def broken():
    raise RuntimeError("no such checkpoint")


def exits():
    sys.exit(7)


def chatty():
    os.write(2, b"from C++\n")
    os.write(1, b"from a print\n")
    logging.getLogger("pipeline.test").warning("from logging")
    return networks.residual()


def watched():
    module = networks.residual()
    WATCHED.append(weakref.ref(module))
    return module


def labelled():
    return {"x": networks.images(40), "y": torch.arange(40) % 5}


def draw(models, data, *, scale=1):
    summary = {"value": torch.rand(()) * scale, "models": list(models), "samples": data.samples}
    return pipeline.Result(kind="draw", summary=summary, tables={"odd": [{"x": float("nan")}]})


def watched_is_gone(models, data):
    import gc

    gc.collect()
    return pipeline.Result(kind="gone", summary={"gone": WATCHED[-1]() is None})


def on(kind, model="net", **options):
    return {"kind": kind, "models": [model], "data": "samples", **options}


@pytest.fixture
def run(tmp_path_factory):
    def run_stages(root=None, **stages):
        folder = tmp_path_factory.mktemp("run")
        config = {"name": "mine", "cache": False, "stages": {"samples": SAMPLES, **stages}}
        config |= root or {}
        run_experiment(check(config), folder, [])
        return read_report(folder)

    return run_stages


def statuses(report):
    return {stage_id: record.status for stage_id, record in report.manifest.stages.items()}


@pytest.mark.parametrize(
    ("factory", "cause"), [("broken", "no such checkpoint (at "), ("exits", "SystemExit: 7")]
)
def test_a_failed_stage_skips_its_dependants_and_the_rest_finish(factory, cause, run):
    report = run(
        bad={"kind": "load_model", "factory": f"{HERE}.{factory}"},
        fused={"kind": "fuse", "model": "bad", "data": "samples"},
        after=on("check_shared", "fused"),
        net=NET,
        calls=on("check_shared"),
    )

    assert statuses(report) == {
        "samples": "ok",
        "bad": "failed",
        "fused": "skipped",
        "after": "skipped",
        "net": "ok",
        "calls": "ok",
    }
    assert report.manifest.status == "failed"
    assert cause in report.manifest.stages["bad"].reason
    assert re.search("'bad'.*failed", report.manifest.stages["fused"].reason)
    assert "Traceback" in (report.folder / "run.log").read_text()
    assert "1 stage failed (bad)" in (report.folder / "index.html").read_text()


def test_a_factory_that_does_not_exist_in_its_module_is_named(run):
    report = run(net={"kind": "load_model", "factory": "tests.networks.residul"})

    assert "Did you mean 'residual'?" in report.manifest.stages["net"].reason


def test_an_absent_device_skips_its_stage_with_a_warning(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    report = run({"device": "cuda"}, net=NET, timing=on("latency"))

    assert (report.manifest.status, statuses(report)["timing"]) == ("ok", "skipped")
    assert "cuda is not available" in report.manifest.stages["timing"].reason
    assert report.results["timing"].tables == {"timings": []}
    assert report.results["timing"].findings[0].severity == "warning"


@pytest.mark.parametrize(
    ("fail_on", "fails"), [("never", False), ("error", False), ("warning", True)]
)
def test_fail_on_gates_on_findings(fail_on, fails, run):
    report = run({"fail_on": fail_on}, net=NET, calls=on("check_shared"))  # its ReLU is shared

    assert (report.manifest.status, bool(report.manifest.failed_gates)) == ("ok", fails)


def test_the_users_own_kind_gets_its_models_data_and_options(run):
    report = run(net=NET, mine=on(f"{HERE}.draw", models=["net", "net"], scale=0))

    assert report.results["mine"].summary == {"value": 0, "models": ["net", "net#1"], "samples": 16}
    assert json.loads((report.folder / "stages/mine/result.json").read_text())["tables"] == {
        "odd": [{"x": None}]
    }


def test_a_model_can_be_held_against_itself(run):
    drift = on("featuremap_similarity", models=["net", "net"], devices={"net#1": "cpu"})

    rows = run(net=NET, drift=drift).results["drift"].tables["layers"]

    assert {(row["model"], row["reference"], row["state"]) for row in rows} == {
        ("net", "net", "identical")
    }


@pytest.mark.slow
def test_a_stages_seed_depends_on_the_runs_seed_and_its_own_id_alone(run):
    def values(seed, *ids):
        report = run({"seed": seed}, net=NET, **{stage_id: on(f"{HERE}.draw") for stage_id in ids})
        return [report.results[stage_id].summary["value"] for stage_id in ids]

    a, b = values(0, "a", "b")

    assert a != b
    assert values(0, "b") == [b]
    assert values(1, "b") != [b]


@pytest.mark.slow
def test_one_seed_repeats_every_figure(run):
    stages = {
        "samples": {
            "kind": "load_data",
            "factory": f"{HERE}.labelled",
            "label": "y",
            "batch_size": 8,
        },
        "source": {**NET, "train": {"epochs": 1}},
        "net": {"kind": "train", "model": "source", "data": "samples"},
        "qat": {
            "kind": "qat",
            "model": "net",
            "data": "samples",
            "steps": 3,
            "lr": 1e-3,
            "save": False,
        },
        "drift": on("featuremap_similarity", models=["net", "qat"]),
    }

    first, again, other = (run({"seed": seed}, **stages) for seed in (3, 3, 4))

    assert first.manifest.status == "ok"
    assert first.results == again.results
    assert first.results["drift"].tables != other.results["drift"].tables


def test_train_follows_the_models_entry_and_saves_a_checkpoint(run):
    samples = {"kind": "load_data", "factory": f"{HERE}.labelled", "label": "y"}
    report = run(
        samples=samples,
        net=NET,
        same={"kind": "train", "model": "net", "data": "samples"},
        trained={"kind": "train", "model": "net", "data": "samples", "epochs": 2},
        scores=on("evaluate", models=["net", "same", "trained"]),
    )
    checkpoint = str(report.folder / "stages/trained/model.pt")

    reloaded = run(
        samples=samples,
        net=NET,
        trained={**NET, "path": checkpoint},
        scores=on("evaluate", models=["net", "trained"]),
    )

    scores = report.results["scores"].tables["scores"]
    assert [row["state"] for row in scores] == ["identical", "identical", "ok"]
    assert reloaded.results["scores"].tables["scores"][1] == scores[2]


def test_what_libraries_print_goes_to_the_log(run, capfd):
    report = run(net={"kind": "load_model", "factory": f"{HERE}.chatty"})

    log, screen = (report.folder / "run.log").read_text(), "".join(capfd.readouterr())
    for words in ("from C++", "from a print", "from logging"):
        assert words in log
        assert words not in screen
    assert "[2/2] net     ok in " in screen
    assert " samples, with" in screen


@pytest.mark.slow
def test_a_value_is_released_after_its_last_reader(run):
    report = run(
        net=NET,
        early={"kind": "load_model", "factory": f"{HERE}.watched"},
        before=on(f"{HERE}.watched_is_gone", "early"),
        after=on(f"{HERE}.watched_is_gone"),
    )

    assert [report.results[stage_id].summary["gone"] for stage_id in ("before", "after")] == [
        False,
        True,
    ]
