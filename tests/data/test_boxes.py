"""COCO and YOLO labels, as people save them."""

import json

import pytest

import pipeline
from pipeline.core.errors import InputError
from tests.told_detectors import coco, save_images

SIZE = (200, 100)
WANTED = [[[20, 10, 60, 50, 1], [100, 50, 200, 100, 0]], [], [[0, 0, 100, 50, 1]]]
LINES = {"000.txt": "1 0.2 0.3 0.2 0.4\n0 0.75 0.75 0.5 0.5\n", "002.txt": "1 .25 .25 .5 .5"}


@pytest.fixture
def images(tmp_path):
    return save_images(tmp_path / "set" / "images" / "val", 3, SIZE)


def read(images, label, **options):
    data = pipeline.load_data(images, label=str(label), preprocess={"size": [16, 16]}, **options)
    return data.first().annotations


def rows_of(labels):
    return [
        [
            [*map(round, box), own]
            for box, own in zip(it.boxes.tolist(), it.classes.tolist(), strict=True)
        ]
        for it in labels
    ]


def coco_file(images, change=None, encoding="utf-8"):
    boxes = [[(20, 10, 40, 40, 1), (100, 50, 100, 50, 0, 1)], [], [(0, 0, 100, 50, 1)]]
    content = coco(boxes, {0: "café", 1: "dog"}, SIZE)
    if change:
        change(content)
    (file := images.parent / "boxes.json").write_text(
        json.dumps(content, ensure_ascii=False), encoding
    )
    return file


def each(part, key, change):
    return lambda content: [it.update({key: change(it[key])}) for it in content[part]]


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (None, "utf-8-sig"),
        (None, "utf-16"),
        (each("images", "file_name", "val/{}".format), "utf-8"),
        (each("images", "file_name", "C:\\data\\export\\{}".format), "utf-8"),
        (each("images", "file_name", lambda it: it.replace("png", "JPG")), "utf-8"),
        (each("annotations", "image_id", str), "utf-8"),
        (each("annotations", "image_id", float), "utf-8"),
        (each("images", "width", lambda it: None), "utf-8"),
        (lambda it: it["images"].append({"id": 1, "file_name": "train/000.png"}), "utf-8"),
    ],
)
def test_a_coco_file_gives_each_image_its_boxes(images, change, encoding):
    labels = read(images, coco_file(images, change, encoding))

    assert rows_of(labels) == WANTED
    assert labels[0].is_crowd.tolist() == [False, True]
    assert labels[0].categories.names == {0: "café", 1: "dog"}


def test_an_unlisted_image_is_left_out_and_so_is_an_ignored_class(images):
    file = coco_file(images, lambda it: it["images"].pop(1))

    assert rows_of(read(images, file, ignore_label="dog")) == [[WANTED[0][1]], []]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (each("images", "file_name", "other_{}".format), "lists none of the images"),
        (each("images", "height", lambda it: 400), "200×400, but it is 200×100"),
        (each("images", "id", lambda it: 1), "image id 1 3 times"),
        (each("annotations", "bbox", lambda it: [n / 200 for n in it]), "shares"),
        (each("annotations", "bbox", lambda it: [150, 60, 190, 90]), "corners"),
        (each("annotations", "bbox", lambda it: it[:3]), r"annotations\.0\.bbox"),
        (each("annotations", "category_id", lambda it: 9), "category_id 9"),
        (each("annotations", "image_id", lambda it: 99), "no box"),
        (lambda it: it.pop("annotations"), "At annotations"),
    ],
)
def test_a_coco_file_that_does_not_fit_is_refused_with_the_cause(images, change, cause):
    with pytest.raises(InputError, match=cause):
        read(images, coco_file(images, change))


def yolo_folder(images, files):
    folder = images.parents[1] / "labels" / "val"
    for name, text in (LINES | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"001.txt": ""},
        {"001.txt": "\r\n", "000.txt": "\ufeff" + LINES["000.txt"].replace("\n", " \r\n\r\n")},
        {"002.txt": "1.0\t2.5e-1\t.25\t.5\t.5\n".encode("utf-16")},
        {"002.txt": "1 0 0 0.5 0.1 0.4 0.5 0.1 0.3"},  # an outline
        {"002.txt": "1 .25 .25 .5 .5\n" * 2},
        {
            "002.txt": "1 .25 .25 .5 .5 .3 .3 2",
            "../../data.yaml": "names: [a, b]\nkpt_shape: [1, 3]",
        },
        {"../train/001.txt": "0 .5 .5 .1 .1", "../train/002.txt": "0 .5 .5 .1 .1"},
    ],
)
def test_yolo_files_give_each_image_its_boxes(images, files):
    folder = yolo_folder(images, files)

    assert rows_of(read(images, folder)) == rows_of(read(images, folder.parent)) == WANTED


@pytest.mark.parametrize(
    "files",
    [
        {"classes.txt": "\ufeffno\r\ntraffic light\r\n\r\n"},
        {"../../data.yaml": "nc: 2\nnames: [no, traffic light]"},
        {"../../data.yaml": "names:\n  1: traffic light\n  0: no  # a comment\n"},
    ],
)
def test_yolo_classes_take_their_names_from_a_file_near_by(images, files):
    labels = read(images, yolo_folder(images, files))

    assert labels[0].categories.names == {0: "no", 1: "traffic light"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"001.txt": "0 50 50 20 20"}, "001.txt, line 1: 50 is not a share"),
        ({"001.txt": "\n0 .5 .5 .2 .2 .93"}, "line 2: it has 6 values"),
        ({"001.txt": "dog .5 .5 .2 .2"}, "dog"),
        ({"001.txt": "0 0,5 0,5 0,2 0,2"}, "0,5"),
        ({"001.txt": "0 nan .5 .2 .2"}, "nan"),
        ({"classes.txt": "dog"}, "the class is 1, but"),
        ({"000.txt": "", "002.txt": ""}, "no box"),
    ],
)
def test_yolo_files_that_do_not_fit_are_refused_with_the_cause(images, files, cause):
    with pytest.raises(InputError, match=cause):
        read(images, yolo_folder(images, files))
