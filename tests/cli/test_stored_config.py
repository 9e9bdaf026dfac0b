"""What a config may take from the environment and from Hydra, and how it is stored."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from pipeline.cli.compose import compose_experiments
from pipeline.cli.config_source import Sources
from pipeline.cli.main import main
from pipeline.core.redaction import redact
from pipeline.dag.check import ConfigError
from pipeline.report.writing.writer import RunWriter

SECRET = "hf_Zq81LmXw27"
OWN = "model=custom", "model.factory=tests.networks.residual"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.onnx", "b.onnx", "x.npz"):
        Path(name).touch()
    Path("mine/experiment").mkdir(parents=True)


def composed(*overrides, sweep=False):
    return compose_experiments(Sources(user_folders=(Path("mine").absolute(),)), overrides, sweep)


def keys_refused(*overrides):
    with pytest.raises(ConfigError) as refusal:
        composed(*overrides)
    return dict(problem.split(": ", 1) for problem in refusal.value.problems)


def stored(*overrides):
    (first,) = composed(*overrides)
    writer = RunWriter(Path("report").absolute(), "mine", first.stored_config, list(overrides))
    return first, writer.manifest, Path("report/config.yaml").read_text()


def rerun(*overrides):
    return compose_experiments(Sources(Path("report").absolute()), overrides, False)[0]


@pytest.mark.slow
def test_references_are_stored_unresolved_and_rerun(monkeypatch, tmp_path):
    for name, value in {"ACCESS": SECRET, "HERE": str(tmp_path), "WIDTH": "8"}.items():
        monkeypatch.setenv(name, value)
    Path("mine/experiment/own.yaml").write_text("""
defaults: [compare, _self_]
data:
  factory: {_target_: tests.networks.images, header: "Key ${.login}", login: "${oc.env:ACCESS}"}
models:
  - ${oc.env:HERE}/a.onnx
  - factory:
      _target_: tests.networks.residual
      same: ${data.factory.login}
      width: ${oc.decode:${oc.env:WIDTH}}
""")

    first, manifest, text = stored("+experiment=own")

    assert SECRET not in text and str(tmp_path) not in text
    assert first.stages["residual"].factory["same"] == SECRET
    assert rerun().stages == first.stages
    assert manifest.environment["variables"] == {"WIDTH": "8"}
    assert redact(f"{SECRET} in {tmp_path}") == f"${{oc.env:ACCESS}} in {tmp_path}"


@pytest.mark.slow
@pytest.mark.parametrize("value", [SECRET, "x", "${oc.env:UNSET_TOKEN,abcdefgh123}"])
def test_a_masked_value_is_refused_until_it_is_given_again(value):
    first, _, text = stored("+experiment=check", f"+model.factory.api_key='{value}'")
    given = first.stages["float"].factory["api_key"]

    assert given not in yaml.safe_load(text)["model"]["factory"]["api_key"]
    with pytest.raises(ConfigError, match=r"model\.factory\.api_key=\$\{oc\.env"):
        rerun()
    assert rerun(f"model.factory.api_key={given}").stages == first.stages


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["job"], ["job", "--resolve"], ["all"], ["hydra"]])
def test_a_printed_config_holds_no_secret(flags, monkeypatch, capsys):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    secrets = "+model.factory.token=${oc.env:MY_TOKEN}", "+model.factory.password=open-sesame"

    assert main(["+experiment=check", *secrets, "--cfg", *flags]) == 0

    printed = capsys.readouterr().out
    assert "***" in printed and SECRET not in printed and "open-sesame" not in printed


@pytest.mark.parametrize("override", [f"+model.token={SECRET}{{", f"seed={{token:{SECRET}}}"])
def test_a_refusal_holds_no_secret(override, capsys):
    assert main(["+experiment=check", override, "junit=junit.xml"]) == 1

    for text in (capsys.readouterr().err, Path("junit.xml").read_text()):
        assert "***" in text and SECRET not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "overrides"),
    [
        ("junit: ${output_root}/ci.xml\nseed: -1\n", []),
        ("junit: outputs/ci.xml\n", ["model=nonesuch"]),
        ("junit: outputs/ci.xml  # for CI\nstages: [\n", []),
    ],
)
def test_a_refusal_replaces_the_junit_file_that_the_config_names(body, overrides):
    Path("mine/experiment/own.yaml").write_text(f"defaults: [check, _self_]\n{body}")
    Path("outputs").mkdir()
    Path("outputs/ci.xml").write_text('<testsuites errors="0"/>')

    assert main(["--config-dir", "mine", "+experiment=own", *overrides]) == 1

    assert ElementTree.parse("outputs/ci.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize("sweep", [False, True])
def test_hydras_own_values_resolve(sweep, tmp_path):
    path = "data.path=${hydra:runtime.cwd}/x.npz"
    (experiment,) = composed("+experiment=check", "data=custom", path, sweep=sweep)

    assert experiment.stages["samples"].path == f"{tmp_path}/x.npz"


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    [
        "hydra.run.dir=x",
        "hydra.sweep.dir=x",
        "hydra.sweep.subdir=x",
        "hydra.output_subdir=x",
        "hydra.job.chdir=true",
        "cache_dir=${hydra:runtime.output_dir}/x",
    ],
)
def test_hydras_folders_are_refused(override):
    assert "output_root" in keys_refused("+experiment=check", override)[override.split("=")[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["+experiment=compare", "models=[a.onnx,b.onnx]"],
        ["+experiment=ptq_vs_float", *OWN, "data.batch_size=8"],
        ["+experiment=latency", "model=timm", "model.name=resnet18"],
        ["+experiment=check", "++stages.float.path=a.onnx"],
    ],
)
def test_the_users_model_does_not_get_the_digits_unasked(overrides):
    advice = keys_refused(*overrides)["data"]

    assert "data=custom" in advice and "data=random" in advice
    assert composed(*overrides, "data=digits")


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "defaults: [check, {override /data: digits}, _self_]",
        "defaults: [check, _self_]\ndata: {factory: pipeline.examples.digits.samples}",
        "defaults: [check, _self_]\nstages: {samples: {factory: pipeline.examples.digits.samples}}",
        "defaults: [check, _self_]\nstages: {samples: {path: x.npz}}",
        "stages: {net: {kind: load_model}}",
    ],
)
def test_an_experiment_may_choose_its_data_and_its_report_reruns(body):
    Path("mine/experiment/own.yaml").write_text(body)

    first, _, _ = stored("+experiment=own", *OWN)

    assert rerun().stages == first.stages
