import onnxruntime
import pytest

import pipeline
from pipeline.analysis.speed import latency as analysis
from pipeline.analysis.speed.attempts import Attempt
from pipeline.profiling.timing.figures import timings
from pipeline.report.decisions.figures import Figures
from pipeline.report.decisions.wording import shown_speed, speed_words
from pipeline.report.diff.rules import Circumstances, moves
from pipeline.shipping.source import float_source
from tests import language_models
from tests.helpers import row, rows

TOKENS = language_models.tokens(2, 40)
BYTES_A_TOKEN = 2 * 2 * 2 * 16 * 4  # blocks, keys and values, heads, values of a head, float32


@pytest.fixture(scope="module")
def module():
    return language_models.llama()


@pytest.fixture(scope="module")
def cached(module):
    return float_source(pipeline.load_model(module), pipeline.load_data(TOKENS))


def timed_as(monkeypatch, **seconds):
    """For each model, the time of a prefill's token and of a decode step."""

    def timed(models, cases, budget, timeout):
        def outcome(case):
            found = {name: [] for name in models}
            for at in range(len(case.budgets)):
                pools = {name: case.own_pools.get(name, case.pool)[at:] for name in models}
                counts = {n: own[0].token_ids.shape[1] for n, own in pools.items() if own}
                rounds = {n: [[seconds[n][it == 1] * it]] * 10 for n, it in counts.items()}
                facts = {name: {"device": "cpu", "threads": 1} for name in rounds}
                for name, timing in timings(rounds, facts).items() if rounds else ():
                    found[name].append(timing)
            return {name: Attempt(own, isolated=True) for name, own in found.items()}

        return list(map(outcome, cases))

    monkeypatch.setattr(analysis, "time_models", timed)


def speed_of(result, model):
    own = [it for it in result.measurements if (it.model, it.about) == (model, "speed")]
    return Figures(stage="", model=model, about="speed", conditions=own[0].conditions, items=own)


def test_the_speed_up_is_of_decoding_and_a_slower_prefill_is_said_beside_it(cached, monkeypatch):
    timed_as(monkeypatch, float=(0.001, 0.040), int4=(0.002, 0.010))
    models = {"float": cached, "int4": cached}

    result = pipeline.latency(
        models, TOKENS, context_lengths=[16, 8], batch_size=2, peak_memory=False
    )

    expected = {"context_length": 16, "median_ms": 10, "speedup": 4, "decode_tokens_per_s": 200}
    expected |= {"first_token_ms": 32, "prefill_tokens_per_s": 1000, "prefill_speedup": 0.5}
    expected |= {"cache_bytes": 2 * 16 * BYTES_A_TOKEN, "process_peak_bytes": None}
    own = row(result, "timings", model="int4")
    assert {key: own[key] for key in expected} == pytest.approx(expected)
    by_length = rows(result, "contexts", model="int4")
    assert [it["first_token_ms"] for it in by_length] == pytest.approx([16, 32])
    assert [(it.code, it.model) for it in result.findings] == [("slower_prefill", "int4")]
    speed = speed_of(result, "int4")
    assert (shown_speed(speed), speed.conditions["context_length"]) == ("faster", 16)
    assert all(ratio in speed_words(speed) for ratio in ("4.00×", "0.50×"))


def test_diff_holds_each_phase_to_the_tolerance_of_a_timing(cached, monkeypatch):
    def speed(*seconds):
        timed_as(monkeypatch, float=(0.001, 0.040), int4=seconds)
        result = pipeline.latency({"float": cached, "int4": cached}, TOKENS, peak_memory=False)
        return speed_of(result, "int4")

    def regressions(new):
        found = moves(speed(0.001, 0.010), new, Circumstances())
        return {it.figure for it in found if it.verdict == "regression"}

    assert regressions(speed(0.00103, 0.0103)) == set()
    assert regressions(speed(0.003, 0.010)) == {"prefill_speedup", "first_token_ms"}
    assert regressions(speed(0.001, 0.030)) == {"speedup", "median_ms"}


def test_a_model_without_a_cache_has_a_prefill_only(module, cached, monkeypatch):
    timed_as(monkeypatch, torch=(0.001, None), onnx=(0.001, 0.010))
    models = {"torch": module, "onnx": cached}

    result = pipeline.latency(models, TOKENS, peak_memory=False)

    own = row(result, "timings", model="torch")
    assert own["prefill_tokens_per_s"] == pytest.approx(1000) and own["reason"]
    assert [own[key] for key in ("decode_tokens_per_s", "median_ms", "fps")] == [None] * 3
    assert row(result, "timings", model="onnx")["speedup"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "context", "mlp"),
    [
        ("llama", "max_position_embeddings", "model.layers.1.mlp"),
        ("gpt2", "n_positions", "transformer.h.1.mlp"),
    ],
)
def test_a_4_bit_file_shows_its_context_and_is_measured_by_layer(kind, context, mlp, in_process):
    made = getattr(language_models, kind)(**{context: 48})
    small = pipeline.quantize(made, TOKENS, recipe="int4").model

    timing = pipeline.latency([small], TOKENS, runs=1, peak_memory=False)
    kernels = pipeline.kernels([small], TOKENS)
    part = pipeline.profile_module([small], TOKENS, module=mlp, runs=1)

    assert timing.summary["context_lengths"] == [48, 32]
    assert kernels.findings == [] and row(part, "lengths")["reason"] is None
    kinds = ("Linear", "Conv1D")
    linears = {name for name, it in made.named_modules() if type(it).__name__ in kinds}
    found = rows(kernels, "kernels", kernel="MatMulNBits", integer=True)
    assert {it["layer"] for it in found} == linears
    assert all(it["layer"] for it in kernels.tables["nodes"])


def test_it_runs_whole_prompts_and_then_one_token_after_the_rest(cached, in_process, monkeypatch):
    seen, run = {}, onnxruntime.InferenceSession.run_with_iobinding

    def watched(session, binding, options):
        run(session, binding, options)
        logits, keys = binding.get_outputs()[:2]
        seen[logits.shape()[1], keys.shape()[2]] = session

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", watched)

    pipeline.latency([cached], TOKENS, context_lengths=[64, 8], runs=2, peak_memory=False)

    assert list(seen) == [(64, 64), (8, 8), (1, 64), (1, 8)]
    assert len(set(seen.values())) == 1


@pytest.mark.slow
def test_the_peak_is_of_a_process_with_the_cache_and_without_torch(cached, in_process):
    result = pipeline.latency([cached], TOKENS, context_lengths=[128, 2], batch_size=64, runs=1)

    short, long = (it["process_peak_bytes"] for it in result.tables["contexts"])
    assert short < 150e6  # importing torch takes more
    assert long - short > 64 * 126 * BYTES_A_TOKEN
