"""The user's data is in a report only with `show_samples`, and is then only text and pictures."""

import base64
import copy
import json
import re

import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from PIL import Image
from torch import nn

import pipeline
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.models.hub import huggingface
from pipeline.report.__main__ import main
from pipeline.report.store.versions import claim_version
from tests.speech_models import save_wav2vec2, write_clips

pytestmark = pytest.mark.slow
HERE = __name__
HOSTILE = '<script>alert("zebra")</script> | **quokka** [a](https://x.test) @walrus'
PICTURES = re.compile(rb"\xff\xd8\xff|\x89PNG|/9j/4|iVBORw0KGgo")  # JPEG and PNG, also in base64


class Net(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.sign = sign

    def forward(self, x):
        level = x.flatten(1).float().mean(1) + 1
        return torch.stack([level, -level], 1) * self.sign


def letters(text):
    return [ord(it) for it in text.ljust(8)[:8]]


def run(root, data, **config):
    stages = {
        name: {"kind": "load_model", "factory": {"_target_": f"{HERE}.Net", "sign": sign}}
        for name, sign in (("float", 1), ("other", -1))
    }
    stages["x"] = {"kind": "load_data", **data}
    stages["scores"] = {"kind": "evaluate", "models": ["float", "other"], "data": "x"}
    stages["scores"] |= config.pop("of_stage", {})
    config |= {"name": "mine", "stages": stages, "cache": False, "task": "classification"}
    folder = claim_version(root / "outputs", "mine")
    assert run_experiment(check(config), folder, []).status == "ok"
    return folder


def texts(root):
    (root / "x.tsv").write_text(f"text\tlabel\n{HOSTILE}\tno\nan aardvark sleeps\tyes\n")
    own = {"path": str(root / "x.tsv"), "label": "label", "classes": ["no", "yes"]}
    return own | {"preprocess": f"{HERE}.letters"}


def photos(root):
    for name, colour in (("cats", "red"), ("dogs", "blue")):
        (root / "x" / name).mkdir(parents=True)
        facts = {"comment": "taken at the zebra's home"}
        Image.new("RGB", (900, 600), colour).save(root / "x" / name / "a.jpg", **facts)
    return {"path": str(root / "x"), "classes": ["cats", "dogs"], "preprocess": {"size": 8}}


def everything(folder):
    return b"".join(it.read_bytes() for it in folder.rglob("*") if it.is_file())


@pytest.mark.parametrize("data", [texts, photos])
@pytest.mark.parametrize(
    "config", [{}, {"show_samples": True, "of_stage": {"show_samples": False}}]
)
def test_unasked_no_text_or_pixel_is_anywhere(tmp_path, data, config):
    folder = run(tmp_path, data(tmp_path), **config)

    stored = everything(tmp_path / "outputs")
    assert not re.search(rb"zebra|quokka|walrus|aardvark", stored) and not PICTURES.search(stored)
    assert 'id="privacy"' not in (folder / "index.html").read_text()
    rows = (folder / "stages/scores/worst_samples.csv").read_text().splitlines()
    assert rows[1].startswith("other,float,0," + "cats/a.jpg," * (data is photos))
    assert ("| 0 | cats/a.jpg | 1 | 1 |" if data is photos else "| 0 | 1 | 1 |") in (
        folder / "report.md"
    ).read_text()


def test_a_text_is_shown_as_text_and_the_report_says_so(tmp_path, capsys):
    folder = run(tmp_path, texts(tmp_path), show_samples=True)

    page, comment = ((folder / it).read_text() for it in ("index.html", "report.md"))
    assert "&lt;script&gt;alert(&#34;zebra&#34;)" in page and "<script>alert" not in page
    assert "<mark>yes</mark>" in page and 'id="privacy"' in page
    tokens = MarkdownIt("commonmark").enable("table").parse(comment)
    cells = [it.children for it in tokens if it.type == "inline" and "zebra" in it.content]
    assert [[(it.type, it.content.replace("\u2060", "")) for it in own] for own in cells] == [
        [("text", HOSTILE)]
    ]
    assert "shown_samples" not in json.loads((folder / "stages/scores/result.json").read_text())
    assert main(["show", str(folder)]) == 0
    screen = capsys.readouterr().out
    assert "show_samples" in screen and "show_samples" in comment and "zebra" not in screen


def test_a_photo_is_shown_small_and_without_its_metadata(tmp_path):
    folder = run(tmp_path, photos(tmp_path), show_samples=True)

    first = re.search(r"!\[input\]\((\S+?)\)", (folder / "report.md").read_text())[1]
    content = (folder / first).read_bytes()
    with Image.open(folder / first) as picture:
        assert picture.size == (360, 240)
        assert picture.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert base64.b64encode(content).decode() in (folder / "index.html").read_text()
    assert PICTURES.search(content) and b"zebra" not in everything(folder)
    (folder / first).unlink()
    assert main(["render", str(folder)]) == 0 and (folder / first).read_bytes() == content


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_transcript_is_stored_only_when_asked_for(tmp_path, is_asked):
    clips = write_clips(tmp_path / "clips", seconds=(0.3,))
    (clips / "x.tsv").write_text("file\ttext\n0.wav\tzebra quokka\n")
    model = huggingface(str(save_wav2vec2(tmp_path / "model")))
    other = copy.deepcopy(model)
    other.lm_head.weight.data.neg_()
    data = pipeline.load_data(clips / "x.tsv", model=model, label="text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    written = tokenizer.decode(model.eval()(data.first().inputs[0]).logits[0].argmax(-1))
    word = max(re.findall("[a-z]{6,}", written.lower()), key=len)

    result = pipeline.evaluate([model, other], data, show_samples=is_asked)

    stored = repr(dict(result)).lower()
    assert [it in stored for it in ("zebra", word)] == [is_asked] * 2


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("", {"label": "score"}),
        ("", {"header": True}),
        ("a,b,c\n", {"text": "a", "label": "b"}),
        ("a,b,c\n", {"text": ["a", "c"], "label": "b", "pairs": "apart"}),
        ("a,b,c\n", {"text": "a", "label": ["b", "c"]}),
    ],
)
def test_a_refusal_quotes_no_whole_text(tmp_path, header, options):
    rows = (f"{it} is here with a zebra,{it} went off with a quokka,1\n" for it in ("Ann", "Bob"))
    (tmp_path / "x.csv").write_text(header + "".join(rows))

    with pytest.raises(pipeline.InputError, match="Ann") as refusal:
        pipeline.load_data(tmp_path / "x.csv", preprocess=letters, **options)

    assert not re.search("zebra|quokka", str(refusal.value))
