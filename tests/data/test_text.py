import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pipeline
from pipeline import InputError, load_data
from pipeline.examples.sentences import reviews
from tests.helpers import row

TABLE = 'text,label\n"good, film",1\nbad café,0\n'
TEXTS = ["good, film", "bad café"]


def code_points(*texts):
    return [ord(letter) for letter in "|".join(texts)]


def read(path, **options):
    """The texts and labels as the reader saw them."""
    batches = list(load_data(path, preprocess=code_points, batch_size=1, **options))
    texts = ["".join(map(chr, batch.inputs[0][0].tolist())) for batch in batches]
    return texts, [batch.labels.item() for batch in batches if batch.labels is not None]


def written(folder, content, name="x.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        TABLE.encode("utf-16-le"),
        TABLE.encode("cp1252"),
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        "\n" + TABLE.replace("\n", "\n\n") + ",\n",
        "text;label\ngood, film;1\nbad café;0",
        "sep=;\ntext;label\ngood, film;1,0\nbad café;0,0",
        "text\tlabel\ngood, film\t1\nbad café\t0\n",
        'My reviews\n\n,Label , Text,\n0, 1.0, "good, film",\n1, 0.0, bad café,\n',
        'Review,,\n0,text,label\n1,"good, film",1\n2,bad café,0\n',
        'id,opinion,label\na1,"good, film",TRUE\na2,bad café,FALSE\n',
        'text,label\n"good, film",1\n\ufefftext,label\nbad café,0\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content, tmp_path):
    assert read(written(tmp_path, content), label="label") == (TEXTS, [1, 0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.TXT", "\ufeffgood, film\r\n\r\n  \r\nbad café"),
        ("x.csv", "text\ngood, film\nbad café\n"),
        ("x.csv", '1,"good, film"\n0,bad café\n'),
        ("x.jsonl", '\ufeff{"id": 1, "text": "good, film"}\r\n\n{"text": "bad caf\\u00e9"}\n'),
        ("x.jsonl", '"good, film"\n"bad café"\n'),
    ],
)
def test_every_text_counts_and_nothing_else(name, content, tmp_path):
    assert read(written(tmp_path, content, name)) == (TEXTS, [])


def test_quotes_in_a_tab_separated_file_may_be_part_of_the_text(tmp_path):
    path = written(tmp_path, 'sentence\tlabel\n"good" film\t1\n"bad\t0\n', "x.tsv")

    assert read(path, label="label") == (['"good" film', '"bad'], [1, 0])


def test_pairs_scores_and_missing_labels(tmp_path):
    path = written(tmp_path, "premise,hypothesis,y,score\na,b,n/a,0.5\nc,d,2,4\n")

    assert read(path, label="y") == (["a|b", "c|d"], [-1, 2])
    assert read(path, text=["hypothesis", 0], label=-1) == (["b|a", "d|c"], [0.5, 4])


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("x.csv", TABLE, {"label": "labl"}, "'labl'.*'label'"),
        ("x.csv", "a,b\nx y,z w\n", {"header": True}, r"\['a', 'b'\].*data\.text"),
        ("x.csv", TABLE + "good, bad,1\n", {}, r"line 4\D+3\D+2"),
        ("x.csv", TABLE + '"good,1\nbad,0\n', {}, "line 4.*quote"),
        ("x.csv", "text,y\na,pos\n", {"label": "y"}, "line 2.*'pos'.*classes="),
        ("x.csv", TABLE, {"classes": [0, 1]}, "`classes`.*`label`"),
        ("x.csv", "text,label\n", {}, "no samples"),
        ("x.csv", TABLE + "good\0,1\n", {}, "NUL"),
        ("x.txt", "", {}, "no samples"),
        ("x.txt", "хороший фильм".encode("cp1251"), {}, r"cp1251.*data\.encoding"),
        ("x.txt", "a", {"encoding": "utf-9"}, "'utf-9'"),
        ("x.jsonl", '{"text": "a"}\n{"text": \n', {}, "line 2.*JSON"),
        ("x.jsonl", '{"text": "a"}\n{"txt": "b"}\n', {}, "line 2.*'text'"),
        ("x.jsonl", "[" * 100_000, {}, "line 1.*JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_text_is_refused_with_its_place(name, content, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(written(tmp_path, content, name), **options)


def test_a_limit_stops_reading(tmp_path):
    path = written(tmp_path, '"a"\n' * 50 + "not JSON", "x.jsonl")

    assert read(path, limit=30)[0] == ["a"] * 30


@pytest.mark.slow
def test_the_models_tokenizer_and_class_names_are_used(text_model, tmp_path):
    rows = [{"text": "good film", "y": "positive"}, {"text": "bad", "y": "NEGATIVE"}]
    path = written(tmp_path, "\n".join(map(json.dumps, rows)), "x.jsonl")

    (batch,) = load_data(path, model=text_model, label="y", max_length=5)
    (swapped,) = load_data(path, model=text_model, label="y", classes=["positive", "negative"])

    assert batch.names == ("input_ids", "attention_mask")
    assert batch.inputs[0].tolist() == [[2, 5, 7, 3, 0], [2, 6, 3, 0, 0]]
    assert batch.inputs[1].tolist() == [[1, 1, 1, 1, 0], [1, 1, 1, 0, 0]]
    assert (batch.labels.tolist(), swapped.labels.tolist()) == ([1, 0], [0, 1])


def test_a_pair_is_told_apart_for_a_model_that_takes_token_types(text_folder):
    pairs = {"sentence1": ["good"], "sentence2": ["bad"]}

    (batch,) = load_data(pairs, preprocess=text_folder, max_length=5)

    inputs = dict(zip(batch.names, batch.inputs, strict=True))
    assert inputs["input_ids"].tolist() == [[2, 5, 3, 6, 3]]
    assert inputs["token_type_ids"].tolist() == [[0, 0, 0, 1, 1]]


def test_texts_are_padded_by_their_own_length_and_cut_at_the_models(text_model):
    data = load_data(["good " * words for words in (1, 20, 14, 15, 99)], model=text_model)

    assert [tuple(batch.inputs[0].shape) for batch in data] == [(2, 16), (2, 32), (1, 40)]
    assert load_data(["good"], model=text_model).varying_axes == ({1}, {1})
    with pytest.raises(InputError, match=r"max_length.*41.*40"):
        load_data(["good"], model=text_model, max_length=41)


@pytest.mark.slow
def test_figures_do_not_depend_on_the_batch_size(text_model):
    texts = ["good film " * n + "bad " * (n % 3) for n in range(1, 12)]
    dynamic = torch.ao.quantization.quantize_dynamic(text_model, {nn.Linear}, torch.float16)

    one, seven = (
        pipeline.featuremap_similarity(
            [text_model, dynamic], load_data(texts, model=text_model, batch_size=size), local=False
        )
        for size in (1, 7)
    )

    layer = "distilbert.transformer.layer.0.ffn.lin2"
    assert row(one, "layers", layer=layer)["sqnr_db"] == pytest.approx(
        row(seven, "layers", layer=layer)["sqnr_db"], abs=0.05
    )


def test_a_loader_of_strings_is_tokenized(text_model):
    loader = DataLoader([("good", 1), ("bad", 0), ("film", 1)], batch_size=2)

    (batch,) = load_data(loader, model=text_model, label=1, max_length=3)

    assert (batch.inputs[0][:, 1].tolist(), batch.labels.tolist()) == ([5, 6, 7], [1, 0, 1])


def test_text_without_a_tokenizer_is_refused(text_model, tmp_path):
    text_model.save_pretrained(tmp_path)

    with pytest.raises(InputError, match=r"tokenizer.*`preprocess`"):
        load_data(["good"], model=nn.Linear(1, 1))
    with pytest.raises(InputError, match="`preprocess`"):
        load_data(["good"], preprocess=tmp_path)


def test_the_example_sentences_are_distinct_and_balanced():
    texts, labels = read(reviews(), label="sentiment", classes=["negative", "positive"])

    assert (len(set(texts)), sum(labels)) == (260, 130)
    assert read(reviews(), label="sentiment", require_labels=False) == (texts, [])


@pytest.mark.parametrize(("other", "is_noted"), [("0.5", False), ("0", True)])
def test_minus_one_is_a_missing_label_among_classes_only(other, is_noted, tmp_path):
    path = written(tmp_path, f"text,y\na,-1\nb,{other}\n")
    notes = load_data(path, preprocess=code_points, label="y").notes

    assert any("'-1'" in note and "line 2" in note for note in notes) == is_noted
