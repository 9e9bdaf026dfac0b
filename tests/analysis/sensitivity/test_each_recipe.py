"""What each built-in recipe makes is ranked in full, and gets remedies that suit that recipe."""

import pytest
import torch
import yaml
from torch import nn

import pipeline
from pipeline.analysis.sensitivity.subject import Subject
from pipeline.core import configs
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import prepared
from pipeline.quantize.recipe import Override, Recipe
from pipeline.quantize.requantize import Requantizer
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence
from tests import faults, networks, onnx_tools
from tests.helpers import alarms, findings, outputs, rows, sqnr_db


@torch.no_grad()
def gated():
    """Uneven channels, before a SiLU and before a ReLU6."""

    def forward(m, x):
        x = m.depthwise(m.act(m.stem(x)))
        x = x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        return m.head((m.last(m.clip(m.wide(x))) + x).flatten(2).transpose(1, 2))

    torch.manual_seed(0)
    parts = {name: networks.conv(16, 16) for name in ("wide", "last")}
    parts |= {"stem": networks.conv(4, 16), "depthwise": networks.conv(16, 16, groups=16)}
    parts |= {"gate": networks.conv(16, 16, 1), "head": nn.Linear(16, 8)}
    module = networks.Forward(forward, act=nn.SiLU(), clip=nn.ReLU6(), **parts).eval()
    gains = 2 ** torch.linspace(-1, 3, 16)[:, None, None, None]
    module.stem.weight *= gains
    module.depthwise.weight *= 4 / gains
    module.wide.weight *= 2 * gains
    module.last.weight /= gains.transpose(0, 1)
    return module, *networks.images(64).chunk(2)


def attending():
    def forward(m, x):
        x = m.table(x)
        return m.out(m.norm(x + (m.query(x) @ x.transpose(1, 2) / 6).softmax(-1) @ x))

    torch.manual_seed(0)
    parts = {"query": nn.Linear(32, 32), "out": nn.Linear(32, 8), "norm": nn.LayerNorm(32)}
    module = networks.Forward(forward, table=nn.Embedding(100, 32), **parts).eval()
    return module, *torch.randint(100, (2, 32, 6))


class Source:
    def __init__(self, make, folder=None):
        self.module, fitted, self.x = make()
        given = folder and onnx_tools.export(self.module, {"x": fitted}, folder / "float.onnx")
        self.model, self.fitted = (
            pipeline.load_model(given or self.module),
            pipeline.load_data(fitted),
        )
        self._calibrator = Calibrator(prepared(self.model, self.fitted), self.fitted)

    def quantized(self, name, **changes):
        options = configs.merged(configs.read_entry("recipe", name), changes)
        return self._calibrator.calibrate(Recipe.model_validate(options))

    @torch.no_grad()
    def sqnr_db(self, model, x=None):
        x = self.x if x is None else x
        return sqnr_db(self.module(x), outputs(model, pipeline.load_data(x)))

    def blame(self, model, x=None, **options):
        x = self.x if x is None else x
        return pipeline.sensitivity([self.model, model], x, calibration=self.fitted, **options)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        "graph": Source(gated),
        "file": Source(gated, tmp_path_factory.mktemp("gated")),
        "text": Source(attending, tmp_path_factory.mktemp("attending")),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "recipe", "offered"),
    [
        ("graph", "default", {"arithmetic", "bits"}),
        ("file", "default", {"arithmetic", "bits"}),
        ("file", "integer", {"bits", "range", "symmetric"}),
        ("file", "minmax", {"calibration", "equalize", "bits", "rounding", "range", "symmetric"}),
        ("text", "weights_only", {"bits"}),
        ("text", "dynamic", {"arithmetic", "bits"}),
    ],
)
def test_the_rows_add_up_and_an_exact_gain_is_that_of_quantizing_again(
    source, recipe, offered, sources
):
    own = sources[source]
    model = own.quantized(recipe)

    result = own.blame(model, top=3)

    whole = own.sqnr_db(model)
    noise = sum(10 ** (-item["sqnr_db"] / 10) for item in rows(result, "layers", part="both"))
    assert -10 * torch.tensor(noise).log10() == pytest.approx(whole, abs=1.5)
    assert [(f.code, f.severity) for f in result.findings] == [("sensitive_layer", "info")]
    advice = [item for item in result.tables["advice"] if item["override"]]
    assert advice
    for item in advice:
        pasted = yaml.safe_load(item["override_text"])
        assert {*pasted.get("activations", {}), *pasted.get("weights", {})} <= offered
        assert item["gain_is_estimate"] == (recipe not in ("minmax", "weights_only"))
        real = own.sqnr_db(own.quantized(recipe, overrides=[pasted]))
        assert item["gain_is_estimate"] or item["gain_db"] == pytest.approx(real - whole, abs=0.3)


@pytest.mark.parametrize("source", ["graph", "file"])
def test_float_arithmetic_frees_the_quantizers_that_quantizing_again_leaves_out(source, sources):
    own = sources[source]
    plain = {"activations": {"calibration": "minmax", "equalize": 0.0}}
    override = {"match": ["stem", "last", ":add"], "activations": {"arithmetic": "float"}}
    model, pasted = (own.quantized("integer", **plain, overrides=o) for o in ([], [override]))
    subject = subject_of(own, model)
    requantizer = Requantizer(subject.sim, subject.recipe, own.fitted, subject.task)

    (changes,) = requantizer.changes([Override(**override)])

    effect = subject.meter.measure({"": changes}, on_top_of=subject.sim.quantized)[""]
    assert own.sqnr_db(pasted) > own.sqnr_db(model) + 1
    assert effect.pooled.sqnr_db == pytest.approx(own.sqnr_db(pasted), abs=0.3)


def subject_of(source, model):
    data = pipeline.load_data(source.x)
    task = choose_task("auto", Evidence.for_layers(source.model, data))
    return Subject(("float", "int8"), source.model, model, data, task)


@pytest.mark.parametrize("source", ["graph", "file"])
def test_what_a_relu6_cuts_from_scaled_channels_counts_for_its_layer(source, sources):
    own = sources[source]
    model = own.quantized("integer")
    assert any(key.layer == "clip" for it in model.provenance.rescalings for key in it.layers)

    result = own.blame(model, 3 * own.x, advise=False)

    assert findings(result, "unexplained_error") == []


@torch.no_grad()
def test_a_range_that_clips_what_hardly_matters_is_no_fault():
    """Nothing reads the first feature, whose values are the largest by far."""

    def make():
        torch.manual_seed(0)
        module, x = faults.mlp(16, 8), faults.features(512)
        x[:, 0] *= 6
        module[0].weight[:, 0] = 0
        return module, *x.chunk(2)

    own = Source(make)
    model = own.quantized("integer", activations={"equalize": 0.0})
    (quantizer,) = (it for it in model.quantizers(own.fitted.first()) if it.part == "inputs")
    assert quantizer.span[1] < own.x.max() / 2

    result = own.blame(model)

    assert (result.tables["advice"][0]["cause"], alarms(result)) == ("activation_rounding", [])
