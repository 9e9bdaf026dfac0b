"""Composing and checking configs."""

import inspect
import re

import pytest

import pipeline
from pipeline.cli.compose import compose_experiments
from pipeline.cli.config_source import Sources
from pipeline.core import configs
from pipeline.dag.check import ConfigError, check
from pipeline.stages.analyses import Analysis
from pipeline.stages.registry import KINDS

BASE = {
    "net": {"kind": "load_model", "factory": "tests.networks.residual"},
    "samples": {"kind": "load_data", "factory": "tests.networks.images"},
}


def checked(root=None, **stages):
    return check({"name": "mine", "stages": {**BASE, **stages}, **(root or {})})


def problems(root=None, **stages):
    with pytest.raises(ConfigError) as refusal:
        checked(root, **stages)
    return refusal.value.problems


def composed(*overrides, folder=None):
    sources = Sources(user_folders=(folder,) if folder else ())
    return compose_experiments(sources, overrides, sweep=False)[0]


def analysis(kind, **options):
    return {"kind": kind, "models": ["net"], "data": "samples", **options}


def test_every_fault_is_reported_at_once():
    found = problems(
        {"sed": 1},
        weights={"kind": "load_model", "factory": "no_such_module.build", "path": "gone.pt"},
        photos={**BASE["samples"], "batch_sze": 8, "limit": "many"},
        calib={"kind": "calibrat", "model": "net"},
        int8={"kind": "convert", "model": "samples"},
        a={"kind": "fuse", "model": "b", "data": "sample"},
        b={"kind": "fuse", "model": "a", "data": "samples"},
    )

    expected = [
        "sed: unknown.*'seed'",
        "stages.weights.factory: .*module 'no_such_module'",
        "stages.weights.path: .*file: gone.pt",
        "stages.photos.limit: .*integer.*'many'",
        "stages.photos.batch_sze: unknown.*'batch_size'",
        "stages.calib.kind: .*'calibrat'.*'calibrate'",
        "stages.int8.model: .*fake-quantized.*'samples'.*data",
        "stages.a.data: .*'sample'.*'samples'",
        "stages: .*b -> a -> b$",
    ]
    for pattern, problem in zip(expected, found, strict=True):
        assert re.match(pattern, problem)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ({"kind": "fuse", "model": "x", "data": "samples"}, "a cycle: x -> x"),
        ({"kind": "fuse", "model": "net"}, "x.data: is required"),
        ({"model": "net"}, "x.kind: is required. Is the id misspelt?"),
        (None, "should be a mapping"),
        ({**BASE["samples"], "batch_size": True}, "batch_size: should be a valid integer"),
        ({**BASE["samples"], "split": "test"}, "'eval' or 'rest', not 'test'"),
        ({"kind": "load_model", "path": "README.md"}, "needs a `factory` too"),
        ({"kind": "load_model", "factory": "build"}, "not a dotted path"),
        (
            {"kind": "calibrate", "model": "net", "data": "samples", "recipe": "ful_range"},
            "Did you mean 'full_range'",
        ),
        (
            {"kind": "qat", "model": "net", "data": "samples", "recipe": {"weights": {"rang": 1}}},
            "x.recipe.weights.rang: unknown key. Did you mean 'range'",
        ),
        (
            {"kind": "qat", "model": "net", "data": "samples", "loss": "crossentropy"},
            "Did you mean 'cross_entropy'",
        ),
        (analysis("featuremap_similarity"), "models: needs at least 2 entries"),
        (
            analysis("featuremap_similarity", models=["net", "net"], thresholds={"l1": "low"}),
            "x.thresholds.l1: should be a valid number",
        ),
        (analysis("evaluate", models=["samples"]), "needs a model, but 'samples' gives data"),
        (analysis("latency", device="gpu"), "unknown device 'gpu'"),
        (analysis("deploy_device", target="gone.yaml"), "no such file: gone.yaml"),
        (analysis("no_such_module.analyse"), "no module 'no_such_module'"),
    ],
)
def test_each_kind_of_fault(stage, expected):
    (problem,) = problems(x=stage)

    assert expected in problem


@pytest.mark.parametrize("name", ["../up", "a/b", "..", "", "/tmp"])
def test_a_name_cannot_lead_out_of_the_output_root(name):
    assert "cannot name a folder" in problems({"name": name})[0]
    assert "cannot name a folder" in problems(**{name: BASE["net"]})[0]


def test_a_gate_that_would_be_ignored_is_refused():
    assert problems({"limits": {"sqnr": 30}})[0].startswith("limits.sqnr:")


def test_stages_run_as_listed_but_after_what_they_need():
    stages = {
        "late": {"kind": "fuse", "model": "net", "data": "samples"},
        "samples": BASE["samples"],
        "net": BASE["net"],
        "other": BASE["net"],
    }

    assert list(check({"name": "mine", "stages": stages}).stages) == [
        "samples",
        "net",
        "late",
        "other",
    ]


@pytest.mark.slow
def test_a_stages_options_merge_over_its_groups_entry():
    experiment = composed(
        "+experiment=qat_vs_float",
        "recipe=full_range",
        "++stages.source.factory.width=8",
        "++stages.eval_data.batch_size=5",
        "++stages.calib.recipe.activations.bits=16",
        "++stages.qat.recipe=default",
    )

    stages = experiment.stages
    assert stages["source"].factory == {
        "_target_": "pipeline.examples.digits.DigitsNet",
        "width": 8,
    }
    assert (stages["eval_data"].batch_size, stages["eval_data"].label) == (5, "digit")
    assert stages["train_data"].batch_size == 32
    assert (stages["calib"].recipe.activations.bits, stages["calib"].recipe.weights.range) == (
        16,
        "full",
    )
    assert stages["qat"].recipe.weights.range == "auto"


def test_a_stage_with_its_own_source_takes_nothing_from_the_group():
    experiment = composed("+experiment=check", "++stages.samples.factory=tests.networks.images")

    assert experiment.stages["samples"].label is None


@pytest.mark.slow
@pytest.mark.parametrize("experiment", configs.group_options("experiment"))
def test_every_built_in_experiment_takes_every_built_in_entry(experiment):
    choices = [
        "model=resnet18",
        "data=photos",
        "recipe=full_range",
        "target=bpu_bernoulli2",
        "device=mps",
    ]

    own = [f"+experiment={experiment}", *["models=[model,model]"] * (experiment == "compare")]

    assert composed(*own).settings.name == experiment
    assert composed(*own, *choices).settings.device.name == "mps"


@pytest.mark.slow
def test_a_fault_in_a_groups_entry_is_listed_once_under_the_key_that_was_typed():
    with pytest.raises(ConfigError) as refusal:
        composed(
            "+experiment=qat_vs_float",
            "data=custom",
            "data.path=gone.npz",
            "data.lable=y",
            "recipe.weights.range=ful",
        )

    typo, choice, path = refusal.value.problems
    assert re.search("data.lable: .*'lable'.*'label'", typo)
    assert re.match("recipe.weights.range: .*'reduced'.*'full'.*'ful'", choice)
    assert re.match("data.path: .*file: gone.npz", path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "Add +experiment=NAME"),
        (["experiment=check"], "with a plus"),
        (["+experiment=chek"], "Did you mean 'check'"),
        (["+experiment=check", "model=custom"], "model: needs a `factory` or a `path`"),
        (["+experiment=check", "device=cpu,cuda"], "Add -m"),
        (["+experiment=check", "name=a (b)"], "inner quotes"),
        (["+experiment=check", "name=my", "photos"], "has a space"),
        (["+experiment=compare", "models=[a.onnx,", "b.onnx]"], "has a space"),
        (["+experiment=check", "model=resnet50"], "model.name=resnet50"),
        (["+experiment=check", "model.name=resnet50"], "add model=timm"),
        (["+experiment=check", "data=/"], "data=custom data.path=/"),
        (["+experiment=check", "name=${nothing}"], "'nothing' not found"),
    ],
)
def test_hydras_errors_are_reworded(overrides, expected):
    with pytest.raises(pipeline.InputError) as refusal:
        composed(*overrides)

    assert expected in str(refusal.value)


def test_the_saved_config_does_not_need_the_users_config_folder(tmp_path):
    folder = tmp_path / "my configs, é"
    (folder / "recipe").mkdir(parents=True)
    (folder / "recipe" / "wide.yaml").write_text("activations: {bits: 16}\n")
    overrides = ["+experiment=ptq_vs_float", "recipe=full_range", "++stages.calib.recipe=wide"]

    first = composed(*overrides, folder=folder)

    assert check(first.config).stages == first.stages
    assert first.stages["calib"].recipe.weights.range == "auto"


def test_a_target_file_that_is_not_there_is_named():
    with pytest.raises(pipeline.InputError, match=r"no such file: chips/gone\.yaml"):
        composed("+experiment=ptq_vs_float", "target=chips/gone.yaml")


@pytest.mark.slow
def test_one_bad_job_refuses_the_whole_sweep():
    jobs = compose_experiments(
        Sources(), ["+experiment=check", "seed=1,2", "device=cpu,mps"], sweep=True
    )

    assert [(job.settings.seed, job.settings.device.name) for job in jobs] == [
        (1, "cpu"),
        (1, "mps"),
        (2, "cpu"),
        (2, "mps"),
    ]
    with pytest.raises(ConfigError, match="threads"):
        compose_experiments(Sources(), ["+experiment=check", "threads=1,0"], sweep=True)


@pytest.mark.parametrize(
    "kind", [kind for kind, stage in KINDS.items() if issubclass(stage, Analysis)]
)
def test_a_stage_has_the_options_and_defaults_of_its_function(kind):
    parameters = inspect.signature(getattr(pipeline, kind)).parameters
    fields = {name: field for name, field in KINDS[kind].model_fields.items() if name != "kind"}
    measuring = dict.fromkeys(("latency", "memory", "profile_module", "profile_ops"), "device")
    from_groups = {"deploy_device": "target", **measuring}.get(kind)

    assert set(fields) == set(parameters)
    for name in set(fields) - {"models", "data", from_groups}:
        default = parameters[name].default
        assert fields[name].is_required() == (default is inspect.Parameter.empty)
        if not fields[name].is_required():
            assert fields[name].get_default(call_default_factory=True) == (
                [] if default == () else default
            )


def test_an_optional_analysis_goes_with_a_stage_that_it_names():
    stage = {"kind": "evaluate", "models": ["net"], "data": "samples", "optional": True}

    experiment = checked(stays=stage, goes={**stage, "models": ["net", "dropped"]})

    assert list(experiment.stages) == list(experiment.config["stages"]) == [*BASE, "stays"]
    assert "no stage 'dropped'" in problems(x={**stage, "data": "dropped", "optional": False})[0]
