"""The user's own target: by path and by name, and what is said of a bad one."""

import re
from pathlib import Path

import pytest

import pipeline
from pipeline.analysis.placement.facts import FACTS
from pipeline.analysis.placement.rules import Rule
from pipeline.analysis.placement.target import Target, load_target
from pipeline.cli.compose import Sources, compose_experiments
from pipeline.dag.check import check
from tests.analysis.placement.graphs import deploy, devices, graph
from tests.helpers import row

TINY = """
name: tiny
accelerator:
  Conv: [{fact: stride, max: 1}]
  Tanh:
cpu: [Erf]
"""
NET = graph("a = Conv(x, w) b = Conv<strides=[2,2]>(a, w) t = Tanh(b) e = Erf(t) y = Neg(e)")


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "configs" / "target").mkdir(parents=True)
    (tmp_path / "configs" / "target" / "tiny.yaml").write_text(TINY)
    monkeypatch.chdir(tmp_path)
    return Path("configs/target/tiny.yaml")


def composed(*overrides, folders=(), sweep=False):
    sources = Sources(user_folders=folders)
    return compose_experiments(sources, ["+experiment=ptq_vs_float", *overrides], sweep)


@pytest.mark.parametrize("as_given", [str, Path])
def test_from_python(as_given, file):
    found = devices(deploy(NET, target=as_given(file)))

    assert list(found.values()) == ["accelerator", "cpu", "accelerator", "cpu", "unsupported"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    [
        "target=tiny",
        "target={file}",
        "target=../{folder}/{file}",
        "target={absolute}",
        "++stages.placement.target=tiny",
        "++stages.placement.target={file}",
    ],
)
def test_from_the_command_line_and_the_saved_config_needs_no_file(override, file):
    text = override.format(file=file, folder=Path.cwd().name, absolute=file.absolute())
    folders = (Path("configs").absolute(),) if override.endswith("tiny") else ()
    expected = load_target(file)

    (experiment,) = composed(text, folders=folders)
    file.unlink()

    assert experiment.stages["placement"].target == expected
    assert check(experiment.config).stages["placement"].target == expected


def test_a_file_can_extend_a_built_in_target_and_be_swept_over(file):
    file.write_text("defaults: [bpu_bayes, _self_]\nname: mine\naccelerator: {Einsum: []}\n")

    mine, nnapi = (
        job.stages["placement"].target for job in composed(f"target={file},nnapi", sweep=True)
    )

    assert (mine, nnapi.name) == (load_target(file), "nnapi")
    assert {"Conv", "Einsum"} <= set(mine.accelerator)


def rule(text):
    return f"name: a\naccelerator: {{Conv: [{text}]}}"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (rule("{fact: kernal, max: 3}"), "0.fact 'kernal' 'kernel'"),
        (rule("{fact: transB, max: 0}"), "attribute.transB"),
        (rule("{fact: kernel}"), "`min` `max` `one_of`"),
        (rule("{fact: kernel, maximum: 3}"), "maximum 'max'"),
        (rule("{fact: kernel, min: 5, max: 3}"), "`min` 5 `max` 3"),
        (rule("{fact: kernel, max: three}"), "max 'three'"),
        (rule("{fact: kernel, one_of: ['3']}"), "'kernel' '3'"),
        (rule("{fact: mode, max: 3}"), "'mode' `one_of`"),
        (rule("{fact: kernel, max: 3, when: {is_dilated: 'no'}}"), "'is_dilated' 'no'"),
        (rule("{fact: kernel, max: 3, when: {dilated: true}}"), "'is_dilated'"),
        (rule("{fact: attribute.stride, max: 1}"), "Conv 'stride' 'strides'"),
        (rule("{fact: kernel, max: 3, when: {attribute.groups: 1}}"), "'group'"),
        ("name: a\naccelerator: {}\nlimits: [{fact: attribute.axs, max: 1}]", "attribute 'axs'"),
        ("name: a\nacelerator: {}", "'accelerator'"),
        ("accelerator: {}", "name: required"),
        ("name: a\naccelerator: {}\nonnxruntime_table: nnapi.md", "'nnapi.md'"),
        ("name: a\naccelerator:\n\tConv: []", "line 3 tab"),
        ("- Conv", "mapping"),
        ("", "empty"),
    ],
)  # fmt: skip
def test_a_bad_file_is_refused_by_name(text, named, file):
    file.write_text(text)
    in_order = ".*".join(map(re.escape, named.split()))

    with pytest.raises(pipeline.InputError, match=f"(?s){file}.*{in_order}"):
        load_target(file)


@pytest.mark.parametrize("slip", ["conv", "Cnov", "Cov", "Connv"])
def test_a_misspelt_operator_is_pointed_out(slip):
    result = deploy(NET, target={"name": "mine", "accelerator": [slip]})

    assert f"'{slip}'" in row(result, "placement", layer="a")["reason"]


@pytest.mark.parametrize("entry", ["accelerator: {Cnov: [{fact: stride, max: 1}]}", "cpu: [Cnov]"])
def test_it_is_refused_where_the_base_target_would_hide_it(entry, file):
    file.write_text(f"defaults: [bpu_bayes, _self_]\n{entry}")

    with pytest.raises(pipeline.InputError, match=r"'Cnov'.*'Conv'"):
        deploy(NET, target=file)


def test_a_data_sheets_other_operators_are_no_slips():
    target = {"name": "a", "accelerator": ["Sqrt", "Relu", "ReLU"], "cpu": ["Rsqrt", "Relu6"]}

    result = deploy(graph("a = Relu(x) y = Sqrt(a)"), target=target)

    assert result.findings == []


def test_an_operator_that_the_base_target_keeps_on_the_cpu_says_so(file):
    file.write_text("defaults: [bpu_bayes, _self_]\naccelerator: {Erf: []}")

    assert "`cpu`" in row(deploy(NET, target=file), "placement", layer="e")["reason"]


@pytest.mark.parametrize(("ranks", "device"), [([4, 5], "cpu"), ([2, 3], "accelerator")])
def test_a_condition_can_list_its_values(ranks, device):
    rules = [{"fact": "channels", "max": 3, "when": {"input_rank": ranks}}]

    result = deploy(graph("y = Tanh(x)"), target={"name": "a", "accelerator": {"Tanh": rules}})

    assert devices(result) == {"y": device}


@pytest.mark.parametrize(
    ("call", "opset"), [("ReduceMean<axes=[1]>(x)", 13), ("ReduceMean(x, axes)", 18)]
)
def test_an_attribute_is_still_read_where_a_later_opset_makes_it_an_input(call, opset):
    target = {"name": "a", "accelerator": {"ReduceMean": [{"fact": "attribute.axes", "min": 2}]}}

    result = deploy(graph(f"y = {call}", opset=opset, axes=[1]), target=target)

    placed = row(result, "placement")
    assert placed["cause"] == "limit" and re.findall(r"axes|\d+", placed["reason"]) == [
        "axes",
        "1",
        "2",
    ]


def test_a_reason_can_state_the_values_of_facts():
    rule = {"fact": "rank", "max": 1, "reason": "ranks {input_ranks}, {no_fact}"}
    target = {"name": "a", "accelerator": {"Add": [rule]}}

    placed = row(deploy(graph("y = Add(x, b)", b=[1.0] * 8), target=target), "placement")

    assert placed["reason"].endswith("ranks 4 and 1, {no_fact}")


def test_any_attribute_can_be_bounded_also_at_its_default():
    def place(call, **bound):
        target = {"name": "a", "accelerator": {"Pad": [{"fact": "attribute.mode", **bound}]}}
        return row(deploy(graph(f"y = {call}", pads=[0] * 8), target=target), "placement")["reason"]

    assert place('Pad<mode="edge">(x, pads)', one_of=["edge"]) is None
    assert re.search("mode.*constant.*edge", place("Pad(x, pads)", one_of=["edge"]))
    with pytest.raises(pipeline.InputError, match=r"'constant'.*`one_of`"):
        place("Pad(x, pads)", max=1)


@pytest.mark.parametrize("shape", [(1, 4, 8, 8), (3,)])
def test_every_fact_can_be_asked_of_any_operator(shape):
    limits = [{"fact": name, "one_of": [], "when": {name: None}} for name in FACTS]
    target = {"name": "a", "limits": limits, "accelerator": ["Tanh", "ReduceSum", "Add"]}

    result = deploy(
        graph("t = Tanh(x) r = ReduceSum<keepdims=0>(t) y = Add(r, r)", shape), target=target
    )

    assert set(devices(result).values()) == {"accelerator"}


def test_the_manual_names_every_fact_and_key():
    manual = (Path(__file__).parents[3] / "docs" / "reference.md").read_text(encoding="utf-8")
    keys = (*Target.model_fields, *Rule.model_fields)

    assert [name for name in (*FACTS, *keys) if not re.search(f"`{name}[`.]", manual)] == []
