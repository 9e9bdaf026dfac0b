"""Configs as editors save them, and the limits on them."""

import codecs
import json
import re

import pytest

import pipeline
from pipeline.cli.compose import compose_experiments
from pipeline.cli.config_source import Sources
from pipeline.cli.main import main
from pipeline.core.configs import read_entry, read_yaml
from pipeline.dag.check import check

PACKAGE = "# @package _global_\n"
BODY = "seed: 7\nstages:\n  net: {kind: load_model}\n"
MINE = PACKAGE + BODY
WIDE = "activations:\n  bits: 16\n"


@pytest.fixture
def composed(tmp_path):
    def compose(files, *overrides):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return compose_experiments(Sources(user_folders=(tmp_path,)), overrides, sweep=False)[0]

    return compose


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.yaml", codecs.BOM_UTF8 + MINE.encode()),
        ("mine.yaml", MINE.replace("\n", "\r\n").encode("utf-16")),
        ("mine.yaml", "\n# About it\n# @author A. N. Other\n%YAML 1.1\n---\n" + MINE),
        ("mine.yaml", MINE.encode("utf-16-le")),
        ("mine.yaml", MINE.encode() + b"# caf\xe9\n"),
        ("mine.yaml", BODY),
        ("mine.yml", MINE),
        ("mine.YAML", MINE),
    ],
)
def test_an_experiment_works_however_it_was_saved(name, content, composed):
    experiment = composed({f"experiment/{name}": content}, "+experiment=mine")

    assert (experiment.settings.name, experiment.settings.seed) == ("mine", 7)
    assert list(experiment.stages) == ["net"]


def test_a_package_line_under_a_comment_counts_in_any_group(composed):
    content = f"\ufeff# {'long ' * 200}\n---\n{PACKAGE}seed: 3\ndevice: mps\n"

    settings = composed(
        {"device/laptop.yml": content}, "+experiment=check", "device=laptop"
    ).settings

    assert (settings.seed, settings.device.name) == (3, "mps")


def doubling(levels):
    lines = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(levels))
    return "\n".join(["a0: &a0 [x]", *lines])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{MINE}# déjà vu\n".encode() + b"# caf\xe9\n", r"mine\.yaml is not UTF-8"),
        (MINE + "  net: {kind: load_model}\n", r"mine\.yaml, line 5: duplicate key net"),
        (MINE + "  1: {kind: load_model}\n  1: {kind: load_data}\n", "line 6: duplicate key 1"),
        (MINE + "  bad: {kind: [}\n", r"mine\.yaml, line 5 is not valid YAML"),
        (MINE.replace("  net", "\tnet"), "line 4 is not valid YAML: it has a tab"),
        (MINE.replace("  net", "\u00a0\u00a0net"), "line 4: it has a no-break"),
        (MINE.replace("seed: ", "seed:\u00a0"), "line 2 is not valid YAML: it has a no-break"),
        (f"```yaml\n{MINE}```\n", "line 1 .* Markdown fence"),
        ("", r"mine\.yaml is empty"),
        (MINE + "---\nseed: 8\n", "line 5 .* second document"),
        (MINE + "name: ${oops\n", r"mine\.yaml at name"),
        ("- stages\n", "must hold a mapping"),
        (MINE.replace("_global_", "global"), "should be `_global_`, not `global`"),
        (MINE + doubling(25), "line 19: .* over 50,000 keys and values"),
        (MINE + "a: &a [*a]\n", "refers to itself"),
        (MINE + "a: " + "[" * 5000 + "]" * 5000, "nested over 32 deep"),
        (MINE + "a: {x: '${b}'}\nb: {y: '${a}'}\n", "refers to itself"),
        (MINE + "defaults: [mine]\n", "refers to itself"),
        (MINE + "#" * 5_000_000, "over 5 MB"),
        (MINE + "".join(f"  s{n}: 0\n" for n in range(1000)), "1,001 stages, and the limit is"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, cause, composed):
    with pytest.raises(pipeline.InputError, match=cause):
        composed({"experiment/mine.yaml": content}, "+experiment=mine")


@pytest.mark.slow
@pytest.mark.parametrize("twice", ['["${a%d}", "${a%d}"]', '"${a%d}${.a%d}"'])
def test_references_cannot_multiply_without_end(twice, composed):
    lines = "".join(f"a{n + 1}: {twice % (n, n)}\n" for n in range(15))

    with pytest.raises(pipeline.InputError, match="50,000 keys"):
        composed({"experiment/mine.yaml": f"{MINE}a0: x\n{lines}"}, "+experiment=mine")


def test_aliases_and_merge_keys_still_work(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &base {x: 1e-3, y: 2}\nb: {<<: *base, y: 3}\n")

    assert read_yaml(tmp_path / "a.yaml")["b"] == {"x": 0.001, "y": 3}


def test_the_longest_chain_is_put_in_order_and_a_longer_one_refused():
    stages = {
        f"s{n}": {"kind": "fuse", "model": f"s{n - 1}", "data": "d"} for n in range(998, 0, -1)
    }
    stages["s0"] = {"kind": "load_model", "factory": "tests.networks.residual"}
    stages["d"] = {"kind": "load_data", "factory": "tests.networks.images"}

    order = list(check({"name": "long", "stages": stages}).stages)

    assert order == ["s0", "d", *(f"s{n}" for n in range(1, 999))]
    with pytest.raises(pipeline.InputError, match="1,001 stages"):
        check({"name": "long", "stages": {**stages, "more": stages["d"]}})


def test_two_files_of_one_name_are_refused(composed):
    with pytest.raises(pipeline.InputError, match="the same name"):
        composed({"experiment/a.yaml": MINE, "experiment/a.yml": MINE}, "+experiment=a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "overrides"),
    [
        ("default.yaml", ["+experiment=latency"]),
        ("default.yml", ["+experiment=latency", "recipe=full_range"]),  # which extends `default`
        ("full_range.yaml", ["+experiment=latency", "recipe=full_range"]),
        ("full_range.yaml", ["+experiment=extended"]),
        ("full_range.yml", ["+experiment=latency", "++stages.calib.recipe=full_range"]),
    ],
)
def test_a_users_entry_takes_the_place_of_the_built_in_one(file, overrides, composed):
    extended = "defaults: [latency, {override /recipe: full_range}]\n"

    first = composed({f"recipe/{file}": WIDE, "experiment/extended.yaml": extended}, *overrides)

    assert first.stages["calib"].recipe.activations.bits == 16
    assert check(first.config).stages == first.stages


def test_a_users_own_compare_experiment_still_runs_and_says_so(composed, capsys):
    experiment = composed({"experiment/compare.yaml": MINE}, "+experiment=compare")

    assert list(experiment.stages) == ["net"]
    assert re.search(r"compare\.yaml .*built-in", capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.parametrize(("order", "bits"), [("[default]", 16), ("[_self_, default]", 8)])
def test_a_stage_reads_a_defaults_list_as_hydra_does(order, bits, composed):
    files = {"recipe/wide.yaml": f"defaults: {order}\n{WIDE}"}

    for override in ("recipe=wide", "++stages.calib.recipe=wide"):
        experiment = composed(files, "+experiment=latency", override)
        assert experiment.stages["calib"].recipe.activations.bits == bits


def test_recipes_that_extend_each_other_are_refused(tmp_path):
    (tmp_path / "recipe").mkdir()
    for name, other in ("ab", "ba"):
        (tmp_path / "recipe" / f"{name}.yaml").write_text(f"defaults: [{other}]\n")

    with pytest.raises(pipeline.InputError, match="refers to itself"):
        read_entry("recipe", "a", [tmp_path])


@pytest.mark.slow
def test_a_root_config_is_read_only_when_it_is_named(tmp_path, capsys):
    (tmp_path / "config.yml").write_text(BODY, encoding="utf-16")
    arguments = ["--config-dir", str(tmp_path), "--cfg", "job"]

    assert main(arguments) == 0
    assert "only read with --config-name" in capsys.readouterr().err
    assert main([*arguments, "--config-name", "config.yml"]) == 0
    assert capsys.readouterr().out == "seed: 7\nstages:\n  net:\n    kind: load_model\n"


NAMES = {"1.10": "layer1.0", "0": "on"}


def names_of(names):
    net = {"kind": "load_model", "factory": "tests.networks.residual", "names": names}
    return check({"name": "mine", "stages": {"net": net}}).stages["net"].names


@pytest.mark.parametrize(
    "content",
    [
        b"1.10: layer1.0\r\n0: on\r\n",
        b"- [1.10, layer1.0]\n- [0, on]\n",
        json.dumps(NAMES, indent="\t").encode("utf-8-sig"),
        json.dumps(NAMES).encode("utf-16"),
    ],
)
def test_a_name_map_file_keeps_names_that_look_like_numbers(content, tmp_path):
    (tmp_path / "names").write_bytes(content)

    assert names_of(str(tmp_path / "names")) == NAMES


def test_a_name_map_is_a_mapping_or_pairs(composed):
    pairs = "++stages.float.names=[['1.10',layer1.0],[0,on]]"

    assert composed({}, "+experiment=check", pairs).stages["float"].names == NAMES
    assert names_of({"1.10": "layer1.0", 0: "on"}) == NAMES


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([[1.1, "a"]], "Put each in quotes"),
        ({"a": {"b": "c"}}, "should be two layer names"),
        (["ab", "cd"], "'ab' is not a pair"),
        (b'{"a": "b", "a": "c"}', "duplicate key a"),
        (b"0: b\n0: c\n", "duplicate key 0"),
        (b"a:\n", "should be two layer names"),
        (b"a,b\n", "should be a mapping of layer names"),
        (b"", "is empty"),
        ("gone.json", "no such file"),
    ],
)
def test_a_bad_name_map_is_refused(names, cause, tmp_path):
    if isinstance(names, bytes):
        (tmp_path / "names").write_bytes(names)
        names = str(tmp_path / "names")

    with pytest.raises(pipeline.InputError, match=rf"stages\.net\.names: .*{cause}"):
        names_of(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    [
        "cache_dir='~no-such-user/cache'",
        "target='~no-such-user/chip.yaml'",
        "++stages.placement.target='~no-such-user/chip.yaml'",
        "++stages.digits.names='~no-such-user/names.json'",
        "models=[model,'~no-such-user/a.onnx']",
        "++stages.digits.path='~no-such-user/best.pt'",
    ],
)
def test_a_path_in_the_home_of_no_user_is_refused(override, composed):
    arguments = ["+experiment=compare", "models=[{id:digits},model]", override]

    with pytest.raises(
        pipeline.InputError, match=r"~no-such-user/\S+ starts with ~NAME, but there is no such user"
    ):
        composed({}, *arguments)
