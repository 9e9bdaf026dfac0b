import re
import shlex
import struct
import zlib

import numpy as np
import pytest
import timm
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from PIL import Image
from torch import nn

import pipeline
from pipeline import InputError, load_data
from pipeline.data.images import source as image_folder
from tests.helpers import all_inputs, row

PLAIN = {"size": 4}


def save(path, colour=(0, 0, 0), mode="RGB", size=(6, 6), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)
    return path


def tree(root, *folders):
    for shade, folder in enumerate(folders):
        save(root / folder / "a.png", (shade, 0, 0))
    return root


def labels(data):
    return torch.cat([batch.labels for batch in data]).tolist() if data.labelled else None


def classifier(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, classes))


def as_array(image):
    return np.asarray(image)


def test_a_folder_as_people_have_it(tmp_path):
    root = tmp_path / "фото é"
    save(root / "1 grey.PNG", 51, "L")
    save(root / "2 alpha.png", (51, 102, 153, 255), "RGBA")
    save(root / "3 palette.gif", (255, 0, 51))
    save(root / "4 deep.png", 51 * 257, "I;16")
    save(root / "5 ink.tiff", (0, 255, 255, 0), "CMYK")
    save(root / ".cache" / "thumbnail.png")
    for stray in (".DS_Store", "._1 grey.PNG", "Thumbs.db", "notes.txt"):
        (root / stray).write_text("no image")

    data = load_data(root, preprocess=PLAIN)

    expected = [[0.2] * 3, [0.2, 0.4, 0.6], [1, 0, 0.2], [0.2] * 3, [1, 0, 0]]
    torch.testing.assert_close(all_inputs(data).mean((2, 3)), torch.tensor(expected))
    assert not data.labelled
    assert "1 file" in data.notes[1] and "notes.txt" in data.notes[1]


def test_an_image_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    Image.fromarray(np.uint8([[1, 2, 3], [4, 5, 6]])).save(tmp_path / "a.png", exif=exif)
    save(tmp_path / "b.png", size=(3, 2))

    turned, other = load_data(tmp_path, preprocess=as_array)

    assert turned.inputs[0][0, :, :, 0].tolist() == [[4, 1], [5, 2], [6, 3]]
    assert other.inputs[0].shape == (1, 2, 3, 3)


def test_preprocessing_in_numbers(tmp_path):
    Image.fromarray(np.uint8([[0, 51, 102, 255]] * 2)).save(tmp_path / "a.png")
    numbers = {"size": 2, "mean": [0.2], "std": [0.1], "layout": "nhwc"}

    pixels = all_inputs(load_data(tmp_path, preprocess=numbers))

    torch.testing.assert_close(pixels, torch.tensor([[[[0.0], [2.0]]] * 2]))


def test_a_timm_model_or_its_name_gives_its_own_preprocessing(tmp_path):
    save(tmp_path / "a.png", (255, 255, 255))
    model = timm.create_model("test_resnet.r160_in1k", pretrained_cfg_overlay={"std": (0.25,) * 3})

    own = all_inputs(load_data(tmp_path, model=pipeline.load_model(model)))
    named = all_inputs(load_data(tmp_path, preprocess="resnet18.a1_in1k"))

    assert (own.shape, own.unique().tolist()) == ((1, 3, 160, 160), [2])
    assert named.shape == (1, 3, 224, 224)
    assert named[0, 0, 0, 0].item() == pytest.approx((1 - 0.485) / 0.229)


@pytest.mark.slow
def test_a_hugging_face_model_gives_its_processor_and_class_names(image_model, tmp_path):
    data = load_data(tree(tmp_path, "ant", "Tabby_Cat"), model=image_model)

    assert data.first().names == ("pixel_values",)
    assert all_inputs(data)[:, 1].unique().tolist() == [-1]
    assert labels(data) == [1, 2]


def test_folders_that_are_not_the_models_named_classes_give_no_labels(image_model, tmp_path):
    data = load_data(tree(tmp_path, "ant", "bee", "zebra"), model=image_model)

    assert labels(data) is None
    assert "'bee'" in data.notes[-1] and "classes=" in data.notes[-1]


@pytest.mark.parametrize(
    ("folders", "classes", "options", "expected"),
    [
        (["cat", "dog", "eel"], 3, {}, [0, 1, 2]),
        (["cat", "dog", "eel"], 1000, {}, None),
        (["0", "1", "2"], 1000, {}, None),
        (["207", "5"], 1000, {}, [207, 5]),
        (["1", "2", "3"], 3, {}, [0, 1, 2]),
        (["n01440764", "n02102040"], 1000, {}, [0, 217]),
        (["n01440764", "n02102040"], 2, {}, [0, 1]),
        (["cat", "dog"], 1000, {"classes": {"cat": 281, "dog": 207}}, [281, 207]),
        (["cat", "dog", ""], 2, {}, [-1, 0, 1]),
        (["01", "02", "10"], 3, {}, [0, 1, 2]),
        (["Cat", "bird"], 2, {"require_labels": False}, None),
        (["Cat", "bird"], 2, {"structure_only": True}, None),
        (["test_set/a", "test_set/b", "training_set/a", "training_set/b"], 2, {}, [0, 1, 0, 1]),
        (["dev/b", "train/a", "train/b"], 2, {}, [1, 0, 1]),
        (["test", "train/a", "train/b"], 2, {}, [-1, 0, 1]),
        (["test/test/a", "test/test/b", "train/train/a", "train/train/b"], 2, {}, [0, 1, 0, 1]),
        (["x/a", "x/b", "x/c", "y/a", "y/c"], 3, {}, [0, 1, 2, 0, 2]),
        (["x/a", "x/b", "x/c", "y/a", "y/c"], 2, {}, [0, 0, 0, 1, 1]),
        (["set/a", "set/b"], 2, {}, [0, 1]),
        (["a/test", "a/train", "b/test", "b/train"], 2, {}, [0, 0, 1, 1]),
        (["a/images", "b/images"], 2, {}, [0, 1]),
        (["a/x", "a/y", "b/z"], 2, {}, [0, 0, 1]),
        (["a/x", "a/y", "b/z"], 3, {}, None),
        (["bus", "car", "train"], 3, {}, [0, 1, 2]),
        (["train/bus", "train/train"], 2, {"classes": ["bus", "train"]}, [0, 1]),
    ],
)
def test_labels_from_folders(folders, classes, options, expected, tmp_path):
    root = tree(tmp_path, *folders)

    data = load_data(root, model=classifier(classes), preprocess=PLAIN, **options)

    assert labels(data) == expected


@pytest.mark.parametrize(("classes", "has_accuracy"), [(1000, False), (3, True)])
def test_three_folders_give_an_accuracy_only_for_three_classes(classes, has_accuracy, tmp_path):
    fixed_batch = torch.export.export(classifier(classes), (torch.ones(3, 3, 4, 4),))
    model = pipeline.load_model(fixed_batch)
    data = load_data(tree(tmp_path, "a", "b", "c"), model=model, preprocess=PLAIN)

    accuracy = row(pipeline.evaluate(model, data), "scores")["accuracy"]

    assert (accuracy is not None) == has_accuracy


def test_limits_and_splits_decode_only_what_is_used(tmp_path, monkeypatch):
    for number in range(40):
        save(tmp_path / "ab"[number // 20] / f"{number}.png", (number, 0, 0))
    decoded, read_image = set(), image_folder.read_image
    monkeypatch.setattr(
        image_folder, "read_image", lambda path, *rest: decoded.add(path) or read_image(path, *rest)
    )

    assert labels(load_data(tmp_path, preprocess=PLAIN, limit=4)) == [0, 0, 1, 1]
    assert len(all_inputs(load_data(tmp_path, preprocess=PLAIN, split="calibration"))) == 6
    assert len(decoded) <= 10


def test_a_random_transform_gives_the_same_samples_on_every_pass(tmp_path):
    data = load_data(tree(tmp_path, "a", "b"), preprocess=lambda image: torch.rand(1))

    first, second = all_inputs(data), all_inputs(data)

    assert first.equal(second)
    assert first[0] != first[1]


def png(*bodies):
    chunks = (struct.pack(">I", len(b) - 4) + b + struct.pack(">I", zlib.crc32(b)) for b in bodies)
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return png(header, b"IDAT")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "format"),
        (png_header(8, 8), "truncated"),
        (png_header(13_000, 13_000), "150,000,000"),
        (png_header(100_000, 100_000), "150,000,000"),
        (png_header(1, 100_000), "1×100,000.*1,000"),
    ],
    ids=["empty", "cut", "large", "huge", "thin"],
)
def test_a_bad_image_is_named(content, cause, tmp_path):
    save(tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(content)

    with pytest.raises(InputError, match=rf"b\.png.*{cause}"):
        list(load_data(tmp_path, preprocess=PLAIN))


@pytest.mark.parametrize(
    ("folders", "options", "cause"),
    [
        ([], {}, r"\.jpg.*\.png"),
        ([""], {"preprocess": None, "model": nn.Flatten()}, r"data\.preprocess="),
        (["train/a", "val/a"], {}, r"\['train', 'val'\]"),
        (["training_set", "test_set"], {}, r"\['test_set', 'training_set'\]"),
        ([""], {"label": 1}, "a folder for each class"),
        (["cat", "dog"], {"classes": ["cat", "dogs"]}, "'dog'.*`classes`"),
        ([""], {"preprocess": {"size": 4, "meen": 1}}, "meen.*'mean'"),
        ([""], {"preprocess": lambda image: image}, "`preprocess`.*Image"),
        ([""], {"max_length": 3}, "`max_length`"),
    ],
)
def test_a_folder_that_cannot_be_read_as_asked_is_refused(folders, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load_data(tree(tmp_path, *folders), **{"preprocess": PLAIN, **options})


def test_folders_read_without_a_model_give_no_accuracy_for_another_number_of_classes(tmp_path):
    data = load_data(tree(tmp_path, "a", "b", "c"), preprocess=PLAIN)

    scores = [row(pipeline.evaluate(classifier(n), data), "scores") for n in (3, 1000)]

    assert [item["accuracy"] is None for item in scores] == [False, True]


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(1), lambda: np.random.rand(1)], ids=["torch", "numpy"]
)
def test_a_random_transform_follows_the_seed(draw, tmp_path):
    root = tree(tmp_path, "a", "b")
    drawn = [all_inputs(load_data(root, preprocess=lambda _: draw(), seed=n)) for n in range(3)]

    assert len(torch.cat(drawn).unique()) == 3 * 2


def offered(root, **options):
    """The options in each line that a refusal gives to paste, read as the shell and Hydra would."""
    with pytest.raises(InputError) as refusal:
        load_data(root, **options)
    lines = re.findall(r"^  .*?: ('.*)", str(refusal.value), re.MULTILINE)
    words = [word for line in lines for word in shlex.split(line)]
    overrides = OverridesParser.create().parse_overrides(words)
    return [{item.key_or_group.removeprefix("data."): item.value()} for item in overrides]


TEXT_ORDER = [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9]
FROM_ONE = [0, 9, 10, 11, 1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("folders", "as_timm"),
    [
        ([str(n) for n in range(12)], TEXT_ORDER),
        ([str(n) for n in range(1, 13)], FROM_ONE),
        ([f"class{n}" for n in range(1, 13)], FROM_ONE),
        (["Cat", "bird"], [1, 0]),
        (["True", "it's, é", "null"], [2, 0, 1]),
    ],
)
def test_folders_that_sort_in_two_ways_are_refused_with_both(folders, as_timm, tmp_path):
    root, options = tree(tmp_path, *folders), {"preprocess": PLAIN}
    options["model"] = classifier(len(folders))

    found = [labels(load_data(root, **options, **line)) for line in offered(root, **options)]

    assert found == [list(range(len(folders))), as_timm]


def test_some_of_the_numbered_folders_are_refused_with_both_indices(tmp_path):
    root, options = tree(tmp_path, "10", "2"), {"preprocess": PLAIN, "model": classifier(12)}

    found = [labels(load_data(root, **options, **line)) for line in offered(root, **options)]

    assert found == [[2, 4], [10, 2]]


def test_two_levels_that_could_both_be_the_classes_are_refused_with_both(tmp_path):
    root = tree(tmp_path, "a/x", "a/y", "b/x", "b/y")
    options = {"preprocess": PLAIN, "model": classifier(2)}

    found = [labels(load_data(root, **options, **line)) for line in offered(root, **options)]

    assert found == [[0, 1, 0, 1], [0, 0, 1, 1]]


def test_a_model_that_states_no_preprocessing_is_refused_with_the_usual_choices(tmp_path):
    root, model = save(tmp_path / "a.png", (51, 51, 51)).parent, nn.Conv2d(3, 1, 1)

    read = [load_data(root, model=model, **line) for line in offered(root, model=model)]

    red = [all_inputs(data)[0, 0, 0, 0].item() for data in read]
    assert red == pytest.approx([(0.2 - 0.485) / 0.229, 0.2, -0.6, 51, 0.2])


def test_numbers_can_give_blue_first(tmp_path):
    save(tmp_path / "a.png", (10, 20, 30))
    caffe = {"size": 1, "max_value": 255, "channel_order": "bgr", "mean": [1, 2, 3]}

    assert all_inputs(load_data(tmp_path, preprocess=caffe)).flatten().tolist() == [29, 18, 7]


def test_a_uint8_input_takes_raw_pixels_and_asks_only_how_to_resize(tmp_path):
    pixels = torch.ones(1, 4, 4, 3, dtype=torch.uint8)
    model = pipeline.load_model(torch.export.export(nn.Flatten(), (pixels,)))
    root = save(tmp_path / "a.png", (7, 8, 255), size=(4, 4)).parent
    expected = pixels * torch.tensor([7, 8, 255], dtype=torch.uint8)

    torch.testing.assert_close(all_inputs(load_data(root, model=model)), expected)

    save(tmp_path / "b.png", (7, 8, 255), size=(9, 5))
    cropped, stretched = offered(root, model=model)
    for line in (cropped, stretched):
        torch.testing.assert_close(all_inputs(load_data(root, model=model, **line))[1:], expected)


def save_deep(path, values):
    if values.ndim == 2:
        return Image.fromarray(values).save(path)
    header = b"IHDR" + struct.pack(">IIBBBBB", values.shape[1], 1, 16, 2, 0, 0, 0)
    row = b"IDAT" + zlib.compress(b"\0" + values.astype(">u2").tobytes())
    return path.write_bytes(png(header, row, b"IEND"))


@pytest.mark.parametrize(
    ("name", "values", "bits"),
    [
        ("a.png", np.uint16([[0, 819, 4095]]), 12),
        ("a.png", np.uint16([[[0] * 3, [819] * 3, [4095] * 3]]), 12),
        ("a.tiff", np.int32([[0, 51, 255]]), 8),
        ("a.tiff", np.float32([[0, 819, 4095]]), 12),
    ],
    ids=["grey", "colour", "integers", "floats"],
)
def test_values_that_use_few_of_their_bits_need_the_depth(name, values, bits, tmp_path):
    save_deep(tmp_path / name, values)

    with pytest.raises(InputError, match=f"data.bit_depth={bits}"):
        load_data(tmp_path, preprocess=as_array)
    with pytest.raises(InputError, match=f"data.bit_depth={bits}"):
        load_data(tmp_path, preprocess=as_array, bit_depth=bits - 1)
    data = load_data(tmp_path, preprocess=as_array, bit_depth=bits)

    assert all_inputs(data)[0, 0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("dark", "bright"),
    [(np.uint16([[260]]), np.uint16([[65535]])), (np.float32([[1]]), np.float32([[255]]))],
)
def test_a_dark_image_is_read_on_the_scale_of_the_others(dark, bright, tmp_path):
    save_deep(tmp_path / "a.tiff", dark)
    save_deep(tmp_path / "b.tiff", bright)

    assert all_inputs(load_data(tmp_path, preprocess=as_array))[:, 0, 0, 0].tolist() == [1, 255]


@pytest.mark.parametrize(("widths", "axes"), [((40, 60), {2, 3}), ((40, 40), set())])
def test_wide_images_of_several_shapes_leave_room_for_upright_ones(tmp_path, widths, axes):
    def shorter_side_to_10(image):
        width, height = (10 * side // min(image.size) for side in image.size)
        return torch.zeros(3, height, width)

    for number, width in enumerate(widths):
        Image.new("RGB", (width, 20)).save(tmp_path / f"{number}.png")

    assert load_data(tmp_path, preprocess=shorter_side_to_10).varying_axes == (axes,)
