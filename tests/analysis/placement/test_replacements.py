import itertools
import random
from unittest.mock import Mock

import pytest

from pipeline.analysis.placement import partitions as partitioning
from pipeline.analysis.placement.ops import Op
from tests.analysis.placement.graphs import deploy, graph, partitions


def steps(result):
    columns = ("ops", "layers", "partitions_saved", "partitions_left", "together")
    return [tuple(item[name] for name in columns) for item in result.tables["replacements"]]


def test_the_operator_that_cuts_most_often_comes_first_and_those_at_the_ends_never():
    body = """
        start = Erf(x)     a = Tanh(start)
        n = Neg(a)         b = Tanh(n)
        e1 = Erf(b)        c = Tanh(e1)
        e2 = Erf(c)        d = Tanh(e2)
        y = Erf(d)
    """
    result = deploy(graph(body))

    assert partitions(result) == 4
    assert steps(result) == [(["Erf"], ["e1", "e2"], 2, 2, False), (["Neg"], ["n"], 1, 1, False)]


@pytest.mark.parametrize("middle", ["n = Neg(e) y = Tanh(n)", "n = Neg(a) y = Add(e, n)"])
def test_operators_in_a_row_or_side_by_side_only_help_together(middle):
    result = deploy(graph(f"a = Tanh(x) e = Erf(a) {middle}"))

    assert steps(result) == [(["Erf", "Neg"], ["e", "n"], 1, 1, True)]


def test_an_operator_beside_two_cuts_matters_only_once_one_is_closed():
    body = """
        a = Tanh(x) side = Round(a)
        e = Erf(a) b = Tanh(e) n1 = Neg(b) n2 = Neg(n1) y = Add(n2, side)
    """

    assert steps(deploy(graph(body))) == [
        (["Erf"], ["e"], 1, 2, False),
        (["Round", "Neg"], ["side", "n1", "n2"], 1, 1, True),
    ]


def test_one_partition_needs_no_replacement():
    assert steps(deploy(graph("a = Tanh(x) y = Erf(a)"))) == []


def linked(types, writers_of):
    ops = [Op(kind, [], []) for kind in types]
    for position, op in enumerate(ops):
        for writer in writers_of(position):
            op.writers.append(ops[writer])
            ops[writer].readers.append(op)
    return ops, {op for op in ops if op.type == "on"}


def most_visits(ops, accelerated):
    """By walking every path."""

    def paths(op):
        return [[op, *rest] for reader in op.readers for rest in paths(reader)] or [[op]]

    runs = (itertools.groupby(p, accelerated.__contains__) for op in ops for p in paths(op))
    return max(sum(is_on for is_on, _ in run) for run in runs)


def test_on_random_graphs_each_step_saves_what_it_says():
    rng, checked = random.Random(0), 0
    for _ in range(300):
        ops, accelerated = linked(
            rng.choices(["on", "on", "a", "b"], k=12),
            lambda n: [w for w in range(max(n - 3, 0), n) if rng.random() < 0.55],
        )
        count = most_visits(ops, accelerated)
        assert partitioning.partition_count(ops, accelerated) == count
        for step in partitioning.replacement_steps(ops, accelerated, lambda op: op.type):
            accelerated = accelerated | step.ops
            assert step.partitions_before == count > step.partitions_after
            count, checked = most_visits(ops, accelerated), checked + 1
            assert step.partitions_after == count
    assert checked > 300


def test_a_thousand_cuts_take_a_few_passes_over_the_graph(monkeypatch):
    passes = Mock(wraps=partitioning.visits)
    monkeypatch.setattr(partitioning, "visits", passes)
    types = [f"op{n % 80}" if n % 2 else "on" for n in range(2001)]
    ops, accelerated = linked(types, lambda n: [n - 1] if n else [])

    found = partitioning.replacement_steps(ops, accelerated, lambda op: op.type)

    assert [step.partitions_after for step in found] == [976, 951, 926, 901, 876]
    assert passes.call_count < 20
