"""`tune` makes a program, and lowers as few as it can."""

import pytest

import pipeline
from pipeline.core.results import Result
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.recipe import Recipe
from pipeline.tuning import moves, trials
from tests import networks
from tests.recipes import minmax


@pytest.mark.slow
def test_a_bisection_lowers_only_what_the_simulation_finds(net, float_pte, monkeypatch, tmp_path):
    untimed = Result(kind="latency", tables={"timings": []})
    monkeypatch.setattr(trials, "latency", lambda *_, **__: untimed)
    clipped = [
        minmax(activations={"calibration": "percentile", "percentile": it}) for it in (60, 65, 70)
    ]
    monkeypatch.setattr(moves, "with_algorithms", lambda start, saturates: start)
    monkeypatch.setattr(moves, "at_other_prices", lambda *_, **__: [*clipped, minmax()])
    parts = {"calibration": net.calibration, "holdout": net.held_out, "folder": tmp_path}
    search = networks.images(8, seed=4)
    monkeypatch.setattr("pipeline.tuning.search._LEAST_SAVED_BY_LINEARS", 1)  # no `dynamic`
    result = pipeline.tune(float_pte, search, recipe=minmax(), min_sqnr_db=20, **parts)

    assert [row["trial"] for row in result.tables["trials"]] == ["start"]
    assert (result.summary["goals_met"], result.summary["file"]) == (True, "model.pte")
    assert [row["runtime"] for row in result.tables["scores"]] == ["executorch"]
    assert "runtime=executorch" in (tmp_path / "recipe.yaml").read_text()
    recipe = Recipe.model_validate(result.summary["recipe"])
    again = Calibrator(float_pte, net.calibration).calibrate(recipe).provenance
    saved = pipeline.load_model(tmp_path / "model.pte").provenance
    assert saved.quantization_id == again.quantization_id
