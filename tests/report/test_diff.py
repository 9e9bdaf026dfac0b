"""`python -m pipeline.report diff`, on reports written by hand."""

import json

import pytest

from pipeline import Finding, Result
from pipeline.core.measurements import measured
from pipeline.report.__main__ import main
from pipeline.report.store.manifest import StageRecord
from tests.report.made_up import (
    HOSTILE,
    drift,
    edit,
    kernels,
    latency,
    made,
    placement,
    score,
    scores,
    timing,
    timings,
    with_boxes,
    write,
    write_sweep,
)

HASHED = {"model": {"sha256": "a" * 64, "files": {"my.py": "c" * 64}}}
EDITED = {"model": {"sha256": "b" * 64, "files": {"my.py": "d" * 64}}}
RETRAINED = {"model": {"sha256": "b" * 64, "files": {"my.py": "c" * 64}}}
REHASHED = {"model": RETRAINED["model"] | {"sha256_version": 2}}
BUSY = "other programs kept 1.0 core(s) busy during the timing"


@pytest.fixture
def run(tmp_path, capsys):
    def run(old, new, *flags):
        folders = [
            write(tmp_path / name, **own) if isinstance(own, dict) else own
            for name, own in (("v0001", old), ("v0002", new))
        ]
        status = main(["diff", *map(str, folders), *flags])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


@pytest.fixture
def diff(run):
    def diff(old, new, *flags):
        status, text = run(old, new, "--json", *flags)
        found = json.loads(text, parse_constant=pytest.fail)
        statuses = {"no_regression": 0, "incomplete": 1, "regression": 3, "incomparable": 3}
        assert status == statuses[found["outcome"]]
        return found

    return diff


def having(verdict, found, model="onnx"):
    moves = (move for move in (*found["figures"], *found["layers"]) if move["model"] == model)
    return [move["figure"] for move in moves if move["verdict"] == verdict]


def reason(figure, found):
    return next(
        m["reason"] for m in found["figures"] if (m["model"], m["figure"]) == ("onnx", figure)
    )


def test_a_report_against_its_twin_shows_nothing(run):
    status, text = run({}, {"config": {"output_root": "elsewhere", "limits": {"model": None}}})

    assert status == 0
    assert text.strip().splitlines() == [
        "mine v0001 -> mine v0002: No regression",
        "onnx now has 90.0% accuracy (-1.0 points against float's 91.0%).",
        "",
        "Figures",
        "11 figures within tolerance.",
    ]


@pytest.mark.parametrize(
    ("new", "figures"),
    [
        ({"scores": scores(accuracy=0.895, agreement=0.975, sqnr_db=29.0)}, []),
        ({"scores": scores(accuracy=0.894)}, ["accuracy"]),
        ({"scores": scores(agreement=0.974)}, ["agreement"]),
        ({"scores": scores(sqnr_db=28.9)}, ["sqnr_db"]),
        ({"scores": scores(sqnr_db=50.0, state="nonfinite")}, ["sqnr_db"]),
        ({"scores": scores(accuracy=0.99, sqnr_db=None, size_bytes=9000)}, []),
        ({"scores": scores(accuracy=None)}, ["accuracy"]),
        ({"split": placement(2)}, ["partitions"]),
        ({"split": placement(0, mac_share=0.0)}, ["partitions", "mac_share"]),
        ({"split": placement(1, mac_share=0.9)}, ["mac_share"]),
        ({"split": placement(5, "npu", 0.1)}, []),
        ({"split": None}, ["partitions", "mac_share"]),
        ({"timing": None}, ["speedup", "median_ms"]),
        ({"timing": latency()}, ["speedup", "median_ms"]),
    ],
)
def test_what_counts_as_a_regression(new, figures, diff):
    found = diff({}, new)

    assert having("regression", found) == figures
    assert (found["outcome"] == "regression") == bool(figures)


@pytest.mark.parametrize(
    ("old", "new", "count"), [(140.0, 95.0, 0), (None, 120.0, 0), (None, 60.0, 1)]
)
def test_float_rounding_is_no_loss_of_sqnr(old, new, count, diff):
    found = diff({"scores": scores(sqnr_db=old)}, {"scores": scores(sqnr_db=new)})

    assert found["regressions"] == count


def test_tolerances_and_the_model_can_be_set(diff, run):
    old, new = ({"scores": scores(score("calib", sqnr_db=db))} for db in (30.0, 27.0))

    assert diff(old, new)["regressions"] == 1
    assert diff(old, new, "--sqnr-tolerance", "3")["regressions"] == 0
    assert diff(old, new, "--model", "onnx")["regressions"] == 0
    assert run(old, new, "--model", "onx") == (
        1,
        "error: neither report measured a model 'onx'. Did you mean 'onnx'?\n",
    )
    for bad in ("-1", "nan", "much"):
        assert run(old, new, f"--time-tolerance={bad}")[0] == 1


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({}, {"config": {"seed": 1}}, "the seed"),
        ({}, {"data": {"factory": "your.samples"}}, "its source"),
        ({}, {"config": {"data": {"factory": "my.samples", "label": "y"}}}, "the way it is read"),
        ({"data": {"sha256": "a"}}, {"data": {"sha256": "b"}}, "hash"),
        (
            {"data": {"factory": None, "files": {"x.npz": "a"}}},
            {"data": {"factory": None, "files": {"x.npz": "b"}}},
            "its file's hash",
        ),
    ],
)
def test_quality_on_other_data_is_not_compared(old, new, words, diff, run):
    new = new | {"scores": scores(accuracy=0.5, sqnr_db=5.0)}

    found = diff(old, new)

    assert found["regressions"] == 0
    assert having("not_comparable", found) == ["accuracy", "agreement", "sqnr_db"]
    assert words in reason("accuracy", found)
    assert found["outcome"] == "incomparable"
    assert (run(old, new, "--model", "onnx")[0], run(old, new, "--allow-incomparable")[0]) == (3, 0)


def test_a_baseline_without_quality_clears_nothing(diff):
    assert diff({"scores": None}, {})["outcome"] == "incomparable"
    assert diff({"scores": None}, {"scores": None})["outcome"] == "no_regression"


@pytest.mark.parametrize(
    ("passed_before", "flags", "regressions"),
    [
        (True, (), 1),
        (True, ("--model", "onnx"), 1),
        (True, ("--model", "float"), 0),
        (False, (), 0),
    ],
)
def test_a_gate_that_newly_fails_is_a_regression(passed_before, flags, regressions, diff):
    old, new = (
        {
            "manifest": {
                "gates": [{"name": "min_sqnr_db", "passed": it, "message": "", "model": "onnx"}]
            }
        }
        for it in (passed_before, False)
    )

    assert diff(old, new, *flags)["regressions"] == regressions


@pytest.mark.parametrize(("decision", "regressions"), [("check", 0), ("reject", 1)])
def test_a_model_that_is_newly_rejected_is_a_regression(decision, regressions, diff):
    old, new = (
        {
            "manifest": {
                "candidates": [{"model": "onnx", "decision": it, "reason": "", "file": None}]
            }
        }
        for it in ("ship", decision)
    )

    assert diff(old, new)["regressions"] == regressions


def test_placement_on_a_chip_that_was_not_chosen_does_not_count(diff):
    example = placement(3)
    example.summary["example"] = True

    assert (
        diff({}, {"split": example})["regressions"],
        diff({}, {"split": placement(3)})["regressions"],
    ) == (0, 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            {"data": {"sha256": "a"}},
            {"data": {"sha256": "a", "factory": "moved"}, "config": {"seed": 1}},
        ),
        ({}, {"data": {"sha256": "a", "files": {}}}),
        ({}, {"config": {"data": {"factory": "my.samples", "batch_size": 4}}}),
    ],
)
def test_the_same_data_is_known_for_what_it_is(old, new, diff):
    assert having("regression", diff(old, new | {"scores": scores(accuracy=0.5)})) == ["accuracy"]


def alone(ms, **more):
    return {"timing": latency(timing("onnx", ms, **more))}


def inflated():
    """As on a busy machine: the reference's longer call is interrupted, and the model's not."""
    return latency(timing("float_onnx", 13.0, min_ms=3.6, noise=BUSY), timing("onnx", 2.0, 13.0))


@pytest.mark.parametrize(
    ("old", "new", "figures"),
    [
        # The model alone takes twice as long.
        (HASHED, HASHED | {"timing": timings(4.0)}, ["speedup", "median_ms"]),
        (
            {"timing": timings(spread=0.24, margin=0.2)},
            {"timing": timings(4.0, spread=0.24, margin=0.2)},
            ["speedup", "median_ms"],
        ),
        ({}, {"timing": timings(4.0, noise=BUSY)}, ["speedup"]),
        # Both take twice as long: the machine, unless the code changed or no machine drifts so far.
        (HASHED, HASHED | {"timing": timings(4.0, 8.0)}, []),
        (HASHED, HASHED | {"timing": timings(4.0, 8.0), "config": {"recipe": "other"}}, []),
        (HASHED, RETRAINED | {"timing": timings(4.0, 8.0, min_ms=1.9)}, []),
        (HASHED, REHASHED | {"timing": timings(4.0, 8.0)}, []),
        (HASHED, EDITED | {"timing": timings(4.0, 8.0)}, ["median_ms"]),
        ({}, {"timing": timings(4.0, 8.0)}, ["median_ms"]),
        (HASHED, HASHED | {"timing": timings(6.0, 12.0)}, ["median_ms"]),
        (HASHED, EDITED | {"timing": timings(3.0, 6.0)}, []),
        # With no reference.
        (HASHED | alone(2.0), HASHED | alone(4.0), []),
        (HASHED | alone(2.0), HASHED | alone(4.0) | {"config": {"recipe": "other"}}, ["median_ms"]),
        (alone(2.0), alone(9.0, noise=BUSY), []),
        (alone(2.0), alone(20.0, noise=BUSY), ["median_ms"]),
        (alone(2.0, noise=BUSY), alone(4.0), ["median_ms"]),
        # Noise.
        ({"timing": inflated()}, {}, []),
        (HASHED, HASHED | {"timing": timings(40.0, noise=BUSY)}, []),
        ({"timing": timings(threads=2)}, {"timing": timings(4.0, threads=2, noise=BUSY)}, []),
        ({}, {"timing": timings(2.6)}, []),
        ({"timing": timings(margin=0.3)}, {"timing": timings(3.0, margin=0.3)}, []),
        ({"timing": timings(simulated=True)}, {"timing": timings(20.0, simulated=True)}, []),
    ],
)
def test_timings_count_only_beyond_their_noise(old, new, figures, diff):
    found = diff(old, new)

    assert having("regression", found) == figures
    assert found["regressions"] == len(figures)


@pytest.mark.parametrize(
    ("conditions", "environment", "words"),
    [
        ({"hardware": "EPYC"}, {}, "different hardware: Xeon against EPYC"),
        ({"threads": 4}, {}, "different threads: 1 against 4"),
        ({"batch_size": 64}, {}, "different batch size: 8 against 64"),
        ({"device": "cuda"}, {}, "different device: cpu against cuda"),
        ({}, {"cpus": 8}, "different hardware: 2 against 8 cores"),
        ({}, {"processor_flags": ["avx2"]}, "different hardware: only one processor has avx_vnni"),
    ],
)
def test_timings_under_other_conditions_are_not_compared(conditions, environment, words, diff):
    machine = {"cpus": 2, "processor_flags": ["avx2", "avx_vnni"]}
    old, new = ({"manifest": {"environment": machine | own}} for own in ({}, environment))

    found = diff(old, new | {"timing": timings(20.0, **conditions)})

    assert found["regressions"] == 0
    assert reason("speedup", found) == reason("median_ms", found) == words


def test_timings_are_matched_by_their_conditions_in_any_order(diff):
    small, large = timing("onnx", 1.0), timing("onnx", 50.0, batch_size=64)
    old = {"timing": latency(small, large)}

    assert diff(old, {"timing": latency(large, small)})["regressions"] == 0
    (lost,) = (m for m in diff(old, {"timing": latency(large)})["figures"] if m["new"] is None)
    assert (lost["verdict"], lost["where"]) == ("regression", "onnxruntime, cpu, batch 8, 1 thread")


@pytest.mark.parametrize(
    ("new", "figures"),
    [
        (kernels(a=True, b=False, c=False), ["integer_kernels", "kernel"]),
        (kernels(a=False, b=True, c=True), ["kernel"]),  # the count hides it
        (kernels(quantized=2, a=True, b=False, c=False), ["kernel"]),  # the recipe leaves b float
        (kernels(a=True, c=False), []),  # b is gone from the network
    ],
)
def test_a_lost_integer_kernel(new, figures, diff):
    found = diff({"run": kernels(a=True, b=True, c=False)}, {"run": new})

    assert having("regression", found) == figures


def test_without_a_kernels_stage_the_count_of_the_export_decides(diff):
    old, new = (
        {"onnx": made("export_onnx", integer_kernels=n, quantized_layers=n)} for n in (7, 6)
    )

    assert having("regression", diff(old, new)) == ["integer_kernels"]


@pytest.mark.parametrize(("peak", "verdict"), [(1050, "same"), (2000, "worse"), (None, "gone")])
def test_peak_memory_is_shown_and_never_counts(peak, verdict, diff):
    rows = ([{"model": "onnx", "device": "cpu", "peak_bytes": it}] for it in (1000, peak))
    old, new = ({"memory": Result(kind="memory", tables={"memory": it})} for it in rows)

    found = diff(old, new)

    assert (found["regressions"], "peak_bytes" in having(verdict, found)) == (0, True)


def test_fused_layers_are_named_after_the_first_of_them_as_on_the_page(diff):
    def fused(sqnr_db, other):
        result = drift({"stem.2": (sqnr_db, 40), f"{other}.relu": (40, 40)})
        stem, last = result.tables["layers"]
        stem["covers"], last["covers"] = ["stem.0", "stem.1", "stem.2"], [other, last["layer"]]
        return {"drift": result}

    found = diff(fused(40, "old"), fused(20, "new"))

    assert sorted(it["layer"] for it in found["layers"]) == ["new", "old", "stem.0"]


def test_the_layers_that_moved_came_and_went(diff):
    def blame(sqnr_db):
        row = {"model": "onnx", "layer": "a", "part": "weights", "sqnr_db": sqnr_db, "exact": True}
        return Result(kind="sensitivity", tables={"layers": [row]})

    old = {"drift": drift({"a": (40, 40), "b": (40, 35), "c": (40, 33)}), "blame": blame(30.0)}
    new = {"drift": drift({"a": (20, 20), "b": (40.5, 19), "d": (40, 18)}), "blame": blame(45.0)}

    found = diff(
        old | {"split": placement(a="accelerator", b="cpu")},
        new | {"split": placement(a="cpu", b="accelerator")},
    )

    moves = [(m["layer"], m["figure"], m["old"], m["new"], m["verdict"]) for m in found["layers"]]
    assert len(moves) == 8
    assert set(moves) == {
        ("a", "device", "accelerator", "cpu", "regression"),
        ("b", "device", "cpu", "accelerator", "better"),
        ("a", "local_sqnr_db", 40, 20, "worse"),
        ("a", "sqnr_db", 40, 20, "worse"),
        ("b", "sqnr_db", 35, 19, "worse"),
        ("c", "layer", True, None, "gone"),
        ("d", "layer", None, True, "new"),
        ("a (weights)", "sensitivity_db", 30, 45, "better"),
    }


@pytest.mark.parametrize(("kl", "verdicts"), [(0.002, []), (0.1, ["worse"])])
def test_a_measured_kl_is_held_against_an_estimate_only_far_from_it(diff, kl, verdicts):
    def blame(found):
        row = {"model": "onnx", "layer": "a", "kl": found, "predicted_kl": 0.001}
        rows = [row | {"exact": bool(found)}]
        return Result(kind="sensitivity", measurements=measured(rows, "sensitivity_kl"))

    found = diff({"blame": blame(None)}, {"blame": blame(kl)})

    assert [it["verdict"] for it in found["layers"]] == verdicts


def test_without_scores_the_output_of_the_layer_comparison_counts(diff):
    old, new = ({"scores": None, "drift": drift({}, db)} for db in (30.0, 20.0))

    assert having("regression", diff(old, new)) == ["sqnr_db"]


def test_what_changed_around_the_figures(diff):
    def own(*findings):
        found = [Finding(code=code, severity="warning", message=text) for code, text in findings]
        return Result(kind="own", findings=found)

    old = {
        "config": {"recipe": {"weights": {"bits": 8}}, "target": {"name": "bpu", "opset": 11}},
        "model": {"sha256": "a", "files": {"my.py": "1", "old.py": "2"}},
        "own": own(("clipping", "3% is clipped"), ("slower", "slow")),
    }
    environment = {
        "processor": "Xeon",
        "cpus": 2,
        "packages": {"torch": "2.12", "timm": "1"},
        "git": None,
    }
    cached = {"onnx": StageRecord(kind="export_onnx", status="cached")}
    new = {
        "config": {"recipe": {"weights": {"bits": 4}}, "target": {"name": "npu", "opset": 17}},
        "model": {"sha256": "b", "files": {"my.py": "3"}},
        "manifest": {"environment": environment, "stages": cached},
        "own": own(("clipping", "4% is clipped"), ("divergence", "departs")),
        "more": own(),
    }

    found = diff(old, new)

    def changes(group):
        return {it["key"]: (it["old"], it["new"]) for it in found[group]}

    assert changes("config") == {
        "recipe.weights.bits": (8, 4),
        "target": ("bpu", "npu"),
        "stages.more": (None, {"kind": "own", "data": "samples"}),
    }
    assert changes("environment") == {
        "packages.torch": ("2.11", "2.12"),
        "packages.timm": (None, "1"),
    }
    assert changes("inputs") == {
        "float: sha256": ("a", "b"),
        "float: files.my.py": ("1", "3"),
        "float: files.old.py": ("2", None),
    }
    assert changes("stages") == {"more": (None, "ok")}
    assert [it["code"] for it in found["new_findings"]] == ["divergence"]
    assert [it["code"] for it in found["gone_findings"]] == ["slower"]


def test_an_upgrade_alone_changes_no_config_and_no_input(diff):
    said = {"task": "auto", "metrics": [], "runtime": {"name": "onnxruntime"}}
    old = HASHED | {"config": {"recipe": {"overrides": []}}}
    new = REHASHED | {"config": said | {"recipe": {"overrides": [], "algorithms": []}}}

    found, other = diff(old, new), diff(old, new | {"config": old["config"] | {"task": "none"}})

    assert (found["config"], found["inputs"]) == ([], [])
    assert other["config"] == [{"key": "task", "old": "auto", "new": "none"}]


def test_a_step_may_leave_the_experiment_but_not_the_model_to_ship(diff):
    qat = {"qat": Result(kind="qat"), "scores": scores(score("qat"))}
    only_qat = Result(kind="evaluate", tables={"scores": qat["scores"].tables["scores"][:2]})
    no_onnx = qat | {"scores": only_qat, "onnx": None, "timing": None, "split": None}

    assert diff(qat, {})["regressions"] == 0
    assert diff(qat, {})["models"] == [{"key": "qat", "old": "measured", "new": None}]
    assert "sqnr_db" in having("regression", diff(qat, {"qat": qat["qat"]}), "qat")
    assert "sqnr_db" in having("regression", diff(qat, no_onnx))


def test_a_file_under_a_new_name_is_held_against_the_old_one(diff):
    def compared(reference, name, sqnr_db):
        rows = [score(reference, sqnr_db=None), score(name, sqnr_db=sqnr_db)]
        rows = [row | {"reference": reference} for row in rows]
        none = dict.fromkeys(("float", "onnx", "timing", "split"))
        loaded = dict.fromkeys((reference, name), Result(kind="load_model"))
        return none | loaded | {"scores": Result(kind="evaluate", tables={"scores": rows})}

    found = diff(compared("f1", "q1", 30.0), compared("f2", "q2", 20.0))

    assert (found["regressions"], having("regression", found, "q2")) == (1, ["sqnr_db"])


@pytest.mark.parametrize("status", ["failed", "interrupted", "running"])
def test_an_incomplete_report_clears_nothing(status, run, diff):
    incomplete = {"manifest": {"status": status}}

    code, text = run({}, incomplete)
    assert (code, "Incomplete" in text, "No regression" in text) == (1, True, False)
    found = diff(incomplete, {})
    assert (found["outcome"], len(found["notes"])) == ("no_regression", 1)


def test_sweeps_are_matched_by_their_overrides(tmp_path, diff, run):
    good, poor = ({"scores": scores(sqnr_db=db)} for db in (30.0, 20.0))
    old = write_sweep(tmp_path / "a", {"recipe=x": good, "recipe=y": poor}, ["output_root=a"])
    jobs = {"recipe=z": poor, "recipe=y": poor, "recipe=x": good}
    shuffled = write_sweep(tmp_path / "b", jobs, ["threads=1"])
    worse = write_sweep(tmp_path / "c", {"recipe=x": poor})
    failed = write_sweep(tmp_path / "d", {"recipe=x": {"manifest": {"status": "failed"}}})

    assert diff(old, shuffled)["outcome"] == "no_regression"
    found = diff(old, worse)
    assert having("regression", found["jobs"]["recipe=x"]) == ["sqnr_db"]
    assert [(m["where"], m["verdict"]) for m in found["figures"]] == [("recipe=y", "regression")]
    assert "recipe=x: 1 regression" in run(old, worse)[1]
    assert diff(old, failed)["outcome"] == "incomplete"
    status, text = run(old, old / "jobs/1")
    assert status == 1 and str(old / "jobs/0") in text
    assert diff(old / "jobs/0", old / "jobs/1")["regressions"] == 1


def test_the_terminal_and_markdown_say_what_moved(run):
    new = {"scores": scores(accuracy=0.875), "config": {"threads": 4}}

    assert "onnx accuracy 90.0% 87.5% -2.5 pt REGRESSION" in " ".join(run({}, new)[1].split())
    status, text = run({}, new, "--markdown")
    assert status == 3
    assert "**1 regression.**" in text
    assert "|---|---|--:|--:|--:|--:|\n| onnx | accuracy | 90.0% | 87.5% | -2.5 pt | REG" in text
    assert "\n- config threads: \N{EN DASH} -\\> 4\n" in text


@pytest.mark.slow
def test_two_thousand_layers_fit_a_screen_with_the_cause_first(run):
    old = {f"layer{n}": (40, 40) for n in range(2000)}
    new = dict.fromkeys(old, (40, 10)) | {"layer1500": (25, 10)}

    _, text = run({"drift": drift(old)}, {"drift": drift(new)})

    assert len(text.splitlines()) < 25
    assert text.index("layer1500") < text.index("layer0")
    assert "and 1995 more" in text


def test_names_stay_text(run, diff):
    finding = Finding(code="own", severity="error", message=HOSTILE)
    old = {"drift": drift({HOSTILE: (40, 40)})}
    new = {"drift": drift({HOSTILE: (9, 9)}), "own": Result(kind="own", findings=[finding])}
    new["config"] = {"note": HOSTILE}

    screen, markdown = run(old, new)[1], run(old, new, "--markdown")[1]

    assert "[red]*x*" in screen and not {"\x1b", "\x00"} & {*screen, *markdown}
    assert markdown.count(r"\<img src=x") == markdown.count("<img") == 4
    assert r"\| \[red\]\*x\*" in markdown
    assert diff(old, new)["layers"][0]["layer"] == HOSTILE


def test_a_damaged_table_is_refused_and_a_lost_config_is_told(tmp_path, run):
    new = write(tmp_path / "new", scores=scores(sqnr_db=3.0))
    (new / "config.yaml").write_text("{")
    status, text = run({}, new)
    assert (status, "config.yaml" in text) == (3, True)

    edit(new / "stages/scores/result.json", lambda it: it["tables"]["scores"][0].pop("model"))
    status, text = run({}, new)
    assert (status, "is damaged" in text) == (1, True)


@pytest.mark.parametrize(("now", "outcome"), [(17.0, "regression"), (58.5, "no_regression")])
def test_an_output_that_was_not_scored_counts_too(now, outcome, diff):
    found = diff({"scores": with_boxes(59.0)}, {"scores": with_boxes(now)})

    assert found["outcome"] == outcome


@pytest.mark.parametrize(("accuracy", "outcome"), [(0.3, "regression"), (0.9, "no_regression")])
def test_a_new_model_to_ship_is_held_against_the_old_one_that_stays(accuracy, outcome, diff):
    longer = scores()
    longer.tables["scores"].append(score("next", accuracy))

    found = diff({}, {"scores": longer, "next": Result(kind="export_onnx")})

    assert found["outcome"] == outcome
    assert having("regression", found, "next") == ["accuracy"] * (outcome == "regression")


def test_between_runtimes_only_quality_and_size_are_compared(diff):
    old = {"execution": kernels(a=True, b=True)}
    new = {"execution": kernels(a=True, b=False), "timing": timings(20.0, runtime="other")}
    untimed = {"timing": None, "config": {"runtime": {"name": "other"}}}

    found = diff(old, new)

    assert found["outcome"] == "no_regression"
    assert {*having("not_comparable", found)} == {
        "speedup",
        "median_ms",
        "integer_kernels",
        "size_bytes",
    }
    assert diff(old | {"timing": None}, untimed | {"execution": None})["outcome"] == "no_regression"
    assert having("regression", diff(old, new | {"scores": scores(accuracy=0.5)})) == ["accuracy"]
