import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pipeline
from pipeline import InputError, compare_weights, featuremap_stats
from pipeline.stages.base import Context
from pipeline.stages.registry import KINDS
from tests import networks
from tests.helpers import all_inputs, assert_unchanged, row, rows, snapshot

FIGURES = ("min", "max", "mean", "var", "count", "nonfinite", "clipped")


def passing():
    return nn.Sequential(networks.Apply(lambda x: x * 1))


def output_row(result, layer, **wanted):
    return row(result, "layers", layer=layer, part="outputs", **wanted)


def read_histograms(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: events.Histograms(tag)[-1].histogram_value for tag in events.Tags()["histograms"]}


@pytest.mark.parametrize("exported", [False, True])
def test_a_later_in_place_op_changes_neither_the_figures_nor_the_batch(exported):
    conv = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.constant_(conv.weight, -1)
    module = nn.Sequential(conv, nn.ReLU(inplace=True))
    batch, before = torch.tensor([1.0, 2.0]).reshape(2, 1, 1, 1), snapshot(module)

    result = featuremap_stats(torch.export.export(module, (batch,)) if exported else module, batch)

    figures = [(r["layer"], r["output"], r["min"], r["max"]) for r in result.tables["layers"]]
    assert figures == [
        ("0", "", -2, -1),
        ("0", "input0", 1, 2),
        ("0", "weight", -1, -1),
        ("1", "", 0, 0),
        ("1", "input0", -2, -1),
    ]
    assert (output_row(result, "0")["mean"], output_row(result, "0")["var"]) == (-1.5, 0.25)
    assert batch.flatten().tolist() == [1, 2]
    assert_unchanged(module, before)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_figures_and_histograms_are_numpys_at_any_batch_size(batch_size):
    # The mean dwarfs the spread, and the extremes come late.
    values = 1e4 + torch.randn(15, 3, 5) * torch.linspace(0.1, 2, 15)[:, None, None]
    data = pipeline.load_data(values, batch_size=batch_size)

    result = featuremap_stats(passing(), data, per_channel=True, bins=8)

    channels = rows(result, "channels", part="outputs")
    arrays = [values, *values.unbind(1)]
    assert output_row(result, "0")["shape"] == [15, 3, 5]
    for own, array in zip([output_row(result, "0"), *channels], arrays, strict=True):
        array = array.double().numpy()
        counts, edges = np.histogram(array, 8)
        assert (own["min"], own["max"], own["count"]) == (array.min(), array.max(), array.size)
        assert (own["mean"], own["var"]) == pytest.approx((array.mean(), array.var()), rel=1e-9)
        assert own["histogram"] == counts.tolist()
        assert (own["histogram_low"], own["histogram_high"]) == (edges[0], edges[-1])


def test_masked_scores_are_counted_and_left_out():
    scores = torch.arange(16.0).reshape(1, 4, 4) + torch.full((4, 4), -math.inf).triu(1)

    own = output_row(featuremap_stats(passing(), scores, bins=3), "0")

    # What stays is 0, 4 5, 8 9 10 and 12 to 15.
    assert (own["nonfinite"], own["count"], own["min"], own["max"]) == (6, 10, 0, 15)
    assert (own["mean"], own["var"]) == pytest.approx((9, 21))
    assert own["histogram"] == [2, 3, 5]


def test_a_tensor_with_no_finite_value_has_no_figures():
    own = output_row(featuremap_stats(passing(), torch.full((2, 3), math.nan)), "0")

    assert [own[name] for name in (*FIGURES, "histogram")] == [*[None] * 4, 0, 6, None, None]


def test_an_axis_whose_length_varies_is_null_and_has_no_channels():
    data = [torch.ones(2, 5, 3), torch.zeros(1, 9, 3)]

    along_length = featuremap_stats(passing(), data, per_channel=True, channel_axis=1)
    along_width = featuremap_stats(passing(), data, per_channel=True, channel_axis=-1)

    own = output_row(along_length, "0")
    assert (own["shape"], own["mean"]) == ([3, None, 3], pytest.approx(30 / 57))
    assert along_length.tables["channels"] == []
    assert [r["count"] for r in rows(along_width, "channels", part="outputs")] == [19] * 3


def test_integers_get_a_bin_each():
    result = featuremap_stats(passing(), torch.tensor([[3, 5, 5, 6]]))

    own = output_row(result, "0")
    assert (own["dtype"], own["histogram"]) == ("int64", [1, 0, 2, 1])
    assert (own["histogram_low"], own["histogram_high"]) == (2.5, 6.5)


@pytest.mark.parametrize("form", ["calib", "int8", "onnx"])
def test_a_quantized_input_as_values_and_as_integers(forms, calibration, held_out, form):
    seen, given = all_inputs(calibration), 2 * all_inputs(held_out)
    scale = float(seen.max() - seen.min()) / 255
    zero_point = round(-float(seen.min()) / scale)
    steps = (given / scale).round() + zero_point
    options = {"prefixes": ["0"], "parts": ["inputs"], "bins": 256}

    values, integers = (
        row(featuremap_stats(getattr(forms, form), given, keep_integers=keep, **options), "layers")
        for keep in (False, True)
    )

    assert (values["dtype"], values["zero_point"]) == ("uint8", zero_point)
    assert values["scale"] == integers["scale"] == pytest.approx(scale)
    assert values["clipped"] == pytest.approx(float(((steps < 0) | (steps > 255)).double().mean()))
    assert values["max"] == pytest.approx((255 - zero_point) * scale)
    assert (values["range_min"], values["range_max"]) == pytest.approx(
        (-zero_point * scale, (255 - zero_point) * scale)
    )
    assert (integers["min"], integers["max"]) == (0, 255)
    assert (integers["range_min"], integers["range_max"]) == (0, 255)
    counts = steps.clamp(0, 255).long().flatten().bincount().tolist()
    assert values["histogram"] == integers["histogram"] == counts


@pytest.mark.parametrize("form", ["calib", "int8", "onnx"])
def test_weights_per_channel_have_their_own_scales(forms, held_out, form):
    peaks = forms.module[7].weight.abs().amax(1).tolist()
    options = {"prefixes": ["7.weight"], "per_channel": True, "keep_integers": True}

    channels = featuremap_stats(getattr(forms, form), held_out, **options).tables["channels"]

    assert [each["scale"] for each in channels] == pytest.approx([p / 63 for p in peaks], rel=0.01)
    assert [max(-each["min"], each["max"]) for each in channels] == [63] * 5


def test_every_form_has_every_part_under_one_identity(forms, held_out):
    models = {
        name: getattr(forms, name) for name in ("float", "fused", "float_onnx", "int8", "onnx")
    }

    result = featuremap_stats(models, held_out, bins=0)

    table = result.tables["layers"]
    assert len({(r["model"], r["layer"], r["call"], r["output"]) for r in table}) == len(table)
    assert all(each["count"] for each in table)
    with torch.no_grad():
        logits = forms.module(all_inputs(held_out))
    for name in models:
        own = rows(result, "layers", model=name, layer="7")
        assert [each["output"] for each in own] == ["", "input0", "weight", "bias"]
        assert own[0]["max"] == pytest.approx(float(logits.max()), abs=0.02)


def test_filters(forms, held_out):
    def layers(model=forms.float, **options):
        result = featuremap_stats(model, held_out, parts=["outputs"], bins=0, **options)
        return [each["layer"] for each in result.tables["layers"]]

    assert layers(prefixes=["3.conv", "7"]) == ["3.conv1", "3.conv2", "7"]
    assert layers(prefixes=["3"], types=[nn.Conv2d, "add"]) == ["3.conv1", "3.conv2", "3:add"]
    assert layers(forms.int8, prefixes=["3.conv2"]) == ["3.bn2"]
    assert set(layers()) - set(layers(skip_identities=True)) == {"6"}


def test_the_users_statistic_is_a_mean_over_samples_and_replaces_no_column():
    data = pipeline.load_data(torch.tensor([[1.0, 2], [3, 4], [5, 9]]), batch_size=2)

    own = output_row(featuremap_stats(passing(), data, statistics=[torch.max, "torch.sum"]), "0")

    assert (own["max"], own["user_max"], own["sum"]) == (9, 5, 8)


def test_a_dump_holds_the_chosen_tensors_and_a_second_one_leaves_it_whole(
    forms, held_out, tmp_path
):
    images = all_inputs(held_out)
    data = pipeline.load_data(images, batch_size=8)
    featuremap_stats({"../net": forms.float}, data, dump=["0"], folder=tmp_path)
    for name in ("../net", "other"):
        with pytest.raises(pipeline.InputError, match="another `folder`"):
            featuremap_stats({name: forms.float}, held_out, dump=["1"], folder=tmp_path)

    (folder,) = (tmp_path / "tensors").iterdir()
    *batches, weights = map(load_file, sorted(folder.iterdir()))
    assert [set(batch) for batch in batches] == [{"0", "0/input0"}] * 2
    assert torch.equal(weights["0.weight"], forms.module[0].weight)
    torch.testing.assert_close(torch.cat([b["0"] for b in batches]), forms.module[0](images))


def test_a_stage_dumps_into_its_own_folder(forms, held_out, tmp_path):
    options = {"models": ["int8"], "data": "unseen", "dump": ["7"], "keep_integers": True}
    stage = KINDS["featuremap_stats"](kind="featuremap_stats", **options)
    values = {"int8": forms.int8, "unseen": held_out}

    stage.run(Context("stats", options, tmp_path / "stats", 0, "cpu", values, {}))

    saved = load_file(tmp_path / "stats/tensors/int8/batch-00000.safetensors")
    assert (saved["7"].dtype, saved["7/input0"].dtype) == (torch.float32, torch.uint8)


def test_tensorboard_reads_the_histograms(tmp_path):
    pytest.importorskip("tensorboard")
    one, other = nn.Linear(4, 1, bias=False), nn.Linear(4, 1, bias=False)
    one.weight.data, other.weight.data = torch.ones(1, 4), torch.tensor([[1.0, 1, 1, 3]])
    models = {"a": nn.Sequential(one), "b": nn.Sequential(other)}
    data = torch.tensor([[0.0, 1, 1, 4]])

    featuremap_stats(models, data, bins=2, tensorboard=True, folder=tmp_path / "stats")
    compare_weights(models, data, tensorboard=True, folder=tmp_path / "weights")

    given = read_histograms(tmp_path / "stats/tensorboard/a")["0/input0"]
    assert (list(given.bucket_limit), list(given.bucket)) == ([0, 2, 4], [0, 3, 1])
    assert (given.num, given.sum, given.sum_squares) == (4, 6, 18)
    weights = read_histograms(tmp_path / "weights/tensorboard/b")
    sums = {tag: histogram.sum for tag, histogram in weights.items()}
    assert sums == {"0.weight/a": 4, "0.weight/b": 6, "0.weight/error": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefixes": ["3.conv9"]}, "no layer's name starts with '3.conv9'. Did you mean"),
        ({"types": ["Conv"]}, "no layer is a 'Conv'. Did you mean 'Conv2d'"),
        ({"dump": ["nowhere"], "folder": "."}, "dump: 'nowhere' matches none"),
        ({"dump": ["0"]}, "`dump` writes files, so it needs `folder`"),
        ({"tensorboard": True, "bins": 0}, "`bins` must not be 0"),
        ({"parts": ["activations"]}, "parts"),
        ({"bins": -1}, "bins"),
        ({"channel_axis": 7, "per_channel": True}, "no tensor has an axis 7"),
        ({"statistics": [torch.abs]}, "'abs' must return one number"),
        (
            {"statistics": [torch.det], "prefixes": ["7"]},
            "the statistic 'det' failed on a torch.float32 tensor",
        ),
        ({"device": "tpu"}, "unknown device 'tpu'"),
    ],
)
def test_bad_options_are_refused(forms, held_out, options, message):
    with pytest.raises(InputError, match=message):
        featuremap_stats(forms.float, held_out, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_absent_device_gives_no_figures(forms, held_out):
    with pytest.raises(pipeline.DeviceAbsentError):
        featuremap_stats(forms.float, held_out, device="cuda")
