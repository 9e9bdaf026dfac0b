"""What must hold for any network, tried on networks built at random."""

import copy

import pytest
import torch
import torch.ao.quantization as legacy

import pipeline
from pipeline.quantize.capture import to_graph
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from tests import networks, torch_forms
from tests.helpers import alarms, assert_unchanged, rows, snapshot
from tests.random_networks import fusable_groups, random_network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGES = networks.images(6)
ANALYSES = [
    "check_fused",
    "check_quantizers",
    "check_shared",
    "compare_weights",
    "evaluate",
    "featuremap_similarity",
    "featuremap_stats",
]


def weighted_calls(module):
    """The path of each conv or linear, once for each call, from plain hooks."""
    module, called = copy.deepcopy(module), []
    for path, part in module.named_modules():
        if isinstance(part, torch.nn.Conv2d | torch.nn.Linear):
            part.register_forward_hook(lambda *_, path=path: called.append(path))
    module(IMAGES)
    return sorted(called)


def assert_pairs_fully(module, forms, lowest_db=80):
    models = {"float": module, **forms}
    layers = pipeline.featuremap_similarity(models, IMAGES)
    weights = pipeline.compare_weights(models, IMAGES)
    expected = weighted_calls(module)

    assert layers.tables["unmatched"] == weights.tables["unmatched"] == []
    for name in forms:
        covered = (layer for r in rows(layers, "layers", model=name) for layer in r["covers"])
        assert sorted(layer for layer in covered if layer in expected) == expected
    if lowest_db:
        figures = [
            (r["state"], r["sqnr_db"])
            for t in (layers.tables["layers"], weights.tables["weights"])
            for r in t
        ]
        figures += [(r["local_state"], r["local_sqnr_db"]) for r in layers.tables["layers"]]
        assert all(state == "identical" or db > lowest_db for state, db in figures)
        assert layers.findings == weights.findings == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_unquantized_torch_forms_pair_fully(seed):
    module = random_network(seed)
    forms = {
        "copy": copy.deepcopy(module),
        "fused": legacy.fuse_modules(module, fusable_groups(module)),
        "traced": torch.fx.symbolic_trace(module),
        "fused_fx": copy.deepcopy(torch_forms.fused_fx(module)),
    }

    assert_pairs_fully(module, forms)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 13))
def test_unquantized_exported_forms_pair_fully(seed):
    module, data = random_network(seed), pipeline.load_data(IMAGES)
    graph = to_graph(pipeline.load_model(module), data)
    fused = fuse(graph, data)

    assert_pairs_fully(module, {"graph": graph, "fused": fused, "onnx": to_onnx(fused, data)})


@pytest.mark.parametrize("seed", range(13, 17))
def test_converted_fx_graphs_pair_fully(seed):
    module = random_network(seed)

    assert_pairs_fully(module, {"int8": torch_forms.converted_fx(module, IMAGES)}, lowest_db=None)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(17, 19))
def test_no_analysis_changes_its_model(seed):
    module = random_network(seed)
    forms = [module, torch_forms.prepared_fx(module, IMAGES), torch_forms.qat_fx(module, IMAGES)]
    before = [snapshot(form.train()) for form in forms]
    attributes = [set(vars(part)) for form in forms for part in form.modules()]
    data = 100 * IMAGES

    results = [getattr(pipeline, analysis)(forms, data) for analysis in ANALYSES]

    for form, state in zip(forms, before, strict=True):
        assert_unchanged(form, state)
    assert [set(vars(part)) for form in forms for part in form.modules()] == attributes
    assert torch.equal(data, 100 * IMAGES)
    assert "clipping" in {finding.code for result in results for finding in alarms(result)}
