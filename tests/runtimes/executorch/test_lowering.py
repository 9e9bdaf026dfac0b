"""A lowered program computes what its torch model does, with XNNPACK taking all that it can."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import pipeline
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.models.export_check import require_alike
from pipeline.runtimes.executorch import library, model
from tests.recipes import minmax

EXECUTORCH = {"name": "executorch", "max_length": 12}


def portable_operators(program):
    plan = library.read_program(program).execution_plan[0]
    calls = (it.instr_args for it in plan.chains[0].instructions)
    return Counter(plan.operators[it.op_index].name for it in calls if hasattr(it, "op_index"))


class Attention(nn.Module):
    def forward(self, x, keep):
        heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, keep[:, None, None])
        return {"mixed": mixed, "gates": (functional.hardsigmoid(x) * 2, None)}


@pytest.fixture(scope="module")
def attention():
    given = torch.randn(2, 5, 8), torch.ones(2, 5, dtype=torch.bool)
    axes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    program = torch.export.export(Attention(), given, dynamic_shapes=(axes, axes))
    return pipeline.load_model(program, runtime=EXECUTORCH)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 12])
def test_attention_of_any_length_is_right_also_where_a_row_is_masked_whole(attention, length):
    x = torch.randn(3, length, 8)
    keep = torch.arange(length) < torch.tensor([[length], [1], [0]])
    expected = Attention()(x, keep)

    found = attention.run(Batch((x, keep)))

    assert attention.runtime == "executorch"
    torch.testing.assert_close(found, {"mixed": expected["mixed"], "gates.0": expected["gates"][0]})


@pytest.mark.slow
def test_neither_the_scores_nor_a_gate_leave_xnnpack(attention):
    of_the_mask = {"aten::any", "aten::unsqueeze_copy", "aten::select_copy", "aten::slice_copy"}
    operators = portable_operators(attention.program)

    assert operators.pop("dim_order_ops::_to_dim_order_copy") == 2  # the mask's, to floats
    assert set(operators) <= of_the_mask


def test_a_length_over_the_bound_is_refused(attention):
    with pytest.raises(InputError, match=r"\[1, 12, 8\]"):
        attention.run(Batch((torch.randn(1, 13, 8), torch.ones(1, 13, dtype=torch.bool))))


def test_a_run_without_data_has_the_length_of_the_export_and_not_of_the_bound(attention):
    assert [it.shape for it in attention.ones()] == [(1, 5, 8), (1, 5)]


def test_another_batch_size_is_refused_with_the_option_for_it(float_pte):
    with pytest.raises(InputError, match=r"runtime\.batch_size=3"):
        float_pte.backend.inputs(float_pte, Batch((torch.randn(3, 4, 8, 8),)))


@pytest.mark.parametrize(("agreeing", "is_used"), [({2}, True), ({5}, False), ({5, 7}, True)])
def test_one_late_sample_that_agrees_may_be_chance(agreeing, is_used):
    def run(batch):
        return {"": batch.inputs[0] * (1 if int(batch.inputs[0]) // 2 in agreeing else -1)}

    def right(batch):
        return {"": batch.inputs[0]}

    made = SimpleNamespace(run=run, fixed_batch_size=1)
    data = pipeline.load_data(torch.arange(16.0)[:, None] + 0.5)

    with nullcontext() if is_used else pytest.raises(InputError):
        require_alike("it", made, right, right, data)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2048, 16)
        self.left, self.right = nn.Conv1d(4, 8, 1), nn.Conv1d(4, 8, 1)
        self.last = nn.Conv1d(16, 4, 1)

    def forward(self, ids):
        x = self.table(ids)
        return self.last(torch.cat([self.left(x).relu(), self.right(x)], 1))


@pytest.mark.slow
def test_a_table_stays_int8_and_a_concat_may_have_inputs_of_two_scales():
    torch.manual_seed(0)
    module, ids = Joined().eval(), torch.randint(2048, (64, 4))

    made = pipeline.quantize(module, ids, recipe=minmax(), runtime="executorch").model

    expected, found = module(ids[:4]), made.run(Batch((ids[:4],)))[""]
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert made.size_bytes() < 2048 * 16 * 2  # half of the float table
    assert {it.partition("::")[0] for it in portable_operators(made.program)} <= {
        "aten",
        "dim_order_ops",
    }
    assert "aten::cat" not in portable_operators(made.program)


@pytest.mark.parametrize("given", ["float_pte", "int8_pte"])
def test_a_program_that_differs_from_its_graph_is_refused(given, net, request, monkeypatch):
    """Another network's program stands in for a wrong lowering."""
    right = request.getfixturevalue(given)
    other = pipeline.load_model(right.graph.program())
    for stored in other.module.parameters():
        stored.data += 1
    monkeypatch.setattr(model, "lower", lambda *_, lowered=right.lowered: lowered)

    with pytest.raises(InputError, match="does not compute"):
        right.with_graph(other, net.calibration).size_bytes()


def test_quantize_does_not_lower_the_float_model(net, int8_pte, monkeypatch):
    lowered, asked = int8_pte.lowered, []
    monkeypatch.setattr(model, "lower", lambda module, _: asked.append(module) or lowered)

    recipe = int8_pte.provenance.recipe
    made = pipeline.quantize(net.module, net.calibration, recipe=recipe, runtime="executorch").model

    assert asked == [made.graph.module]


def test_a_module_and_a_bad_option_are_refused(net):
    with pytest.raises(InputError, match="does not declare its inputs"):
        pipeline.load_model(net.module, runtime="executorch")
    with pytest.raises(InputError, match=r"runtime\.batch_size"):
        pipeline.quantize(net.module, net.calibration, runtime={**EXECUTORCH, "batch_size": 0})
