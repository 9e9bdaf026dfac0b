"""The pass driver: what is shared, what is not, and who fails."""

import pytest
import torch
from torch import nn

import pipeline
from pipeline.analysis import passes
from pipeline.analysis.passes import Job, Pass, Want, drive, finish, together
from pipeline.models.layer_graph import Tap

X = torch.arange(12.0).reshape(6, 2) - 5
FIRST, SECOND = Tap("0", 0, ""), Tap("1", 0, "")


@pytest.fixture
def data():
    return pipeline.load_data(X, batch_size=2)


@pytest.fixture
def model(data):
    """A ReLU and a tanh. `calls` grows with each run."""
    module = nn.Sequential(nn.ReLU(), nn.Tanh())
    model = pipeline.load_model(module)
    model.layer_graph(data.first())
    model.calls = calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return model


def outputs(model, data, keep=()):
    seen = []
    yield Pass(data, "running", lambda runs: seen.append(runs.outputs(model)[""]), keep=keep)
    return torch.cat(seen)


def layer(model, data, tap):
    want, seen = Want(model, [tap]), []
    yield Pass(data, "tracing", lambda runs: seen.append(runs.trace(want).layers), [want])
    assert all(list(layers) == [tap] for layers in seen)
    return torch.cat([layers[tap] for layers in seen])


def finished(*generators):
    jobs = [Job(generator) for generator in generators]
    return [finish(job, jobs[number + 1 :]) for number, job in enumerate(jobs)]


def test_three_analyses_share_one_run_of_each_batch(model, data):
    found = finished(outputs(model, data), layer(model, data, FIRST), layer(model, data, SECOND))
    assert len(model.calls) == 3
    for tensor, expected in zip(found, (X.relu().tanh(), X.relu(), X.relu().tanh()), strict=True):
        assert torch.equal(tensor, expected)


def test_layers_beyond_the_budget_are_made_again(model, data, monkeypatch):
    monkeypatch.setattr(passes, "TRACE_BYTES", 0)
    _, second = finished(layer(model, data, FIRST), layer(model, data, SECOND))
    assert len(model.calls) == 6
    assert torch.equal(second, X.relu().tanh())


def test_where_taps_change_the_kernels_only_the_same_taps_are_shared(model, data):
    model.taps_recompile = True
    finished(outputs(model, data), *(layer(model, data, tap) for tap in (FIRST, SECOND, FIRST)))
    assert len(model.calls) == 3 * 3


@pytest.mark.parametrize(("budget", "calls"), [(48, 3), (16, 5), (0, 6)])
def test_outputs_are_kept_for_a_later_pass_within_the_budget(
    model, data, monkeypatch, budget, calls
):
    def twice():
        yield from outputs(model, data, keep=[model])
        return (yield from outputs(model, data))

    monkeypatch.setattr(passes, "OUTPUT_BYTES", budget)
    assert torch.equal(drive(twice()), X.relu().tanh())
    assert len(model.calls) == calls


def test_other_batches_get_a_pass_of_their_own(model, data):
    parts = outputs(model, data), outputs(model, data.only([0])), outputs(model, data)
    assert [len(tensor) for tensor in drive(together(parts))] == [6, 1, 6]
    assert len(model.calls) == 3 + 1


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_a_failure_stays_with_its_analysis(model, data, error):
    def fail(runs):
        if runs.number == 1:
            raise error

    def failing():
        yield Pass(data, "failing", fail)

    bad, good = Job(failing()), Job(outputs(model, data))
    with pytest.raises(error):
        finish(bad, [good])
    assert torch.equal(finish(good), X.relu().tanh())
    assert len(model.calls) == 3


def test_a_run_that_draws_random_numbers_is_not_shared(model, data):
    model.module.register_forward_hook(lambda _, __, output: output + torch.rand(()))
    one, other = finished(outputs(model, data), outputs(model, data))
    assert not torch.equal(one, other)
