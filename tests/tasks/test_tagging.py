"""Tags for words, lists of labels for texts, and a user's metric on texts of several lengths."""

import json

import pyarrow
import pytest
import torch
from pyarrow import parquet
from sklearn.metrics import f1_score
from torch import nn

import pipeline
from pipeline import InputError, evaluate
from pipeline.tasks.tagging import entities
from tests.helpers import row

TAGS = ["O", "B-PER", "I-PER", "B-LOC"]
OTHER_ORDER = ["O", "B-LOC", "B-PER", "I-PER"]
VOCABULARY = {
    **dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "in", "."], "O"),
    **{"ada": "B-PER", "love": "I-PER", "##lace": "B-LOC", "rome": "B-LOC"},
}
SENTENCES = [
    (["Ada", "Lovelace", "in", "Rome", "."], ["B-PER", "I-PER", "O", "B-LOC", "O"]),
    (["in"] * 17 + ["Rome.", "Ada"], ["O"] * 17 + ["B-LOC", "O"]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("tagger")
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
    names = {"id2label": dict(enumerate(TAGS)), "architectures": ["BertForTokenClassification"]}
    transformers.BertConfig(**names).save_pretrained(folder)
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


class Lookup(nn.Module):
    """Tags each token by itself."""

    def __init__(self, **changes):
        super().__init__()
        tags = [TAGS.index(it) for it in (VOCABULARY | changes).values()]
        self.table = nn.Embedding.from_pretrained(torch.eye(4)[tags])

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids)


def jsonl(path, rows):
    path.write_text("".join(json.dumps(it) + "\n" for it in rows))
    return path


def saved(root, form, sentences=SENTENCES):
    order = TAGS if form == "numbers" else OTHER_ORDER
    rows = [
        {
            "id": "1",
            "tokens": words,
            "ner_tags": tags if form == "names" else [*map(order.index, tags)],
        }
        for words, tags in sentences
    ]
    if form == "parquet":
        about = {"info": {"features": {"ner_tags": {"feature": {"names": order}}}}}
        table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
        parquet.write_table(table, root / "a.parquet")
        return root / "a.parquet"
    if form in ("txt", "tsv", "conll"):
        between = "\t" if form == "tsv" else " NN "
        blocks = (
            "".join(f"{w}{between}{t}\r\n" for w, t in zip(*it, strict=True)) for it in sentences
        )
        (root / f"a.{form}").write_text("-DOCSTART- -X- O\n\n" + "\n".join(blocks))
        return root / f"a.{form}"
    return jsonl(root / "a.jsonl", rows)


@pytest.mark.parametrize("form", ["names", "numbers", "parquet", "txt", "tsv", "conll"])
def test_tags_of_words_give_the_f1_of_entities(tmp_path, folder, form):
    label = None if form == "conll" else "ner_tags"
    data = pipeline.load_data(saved(tmp_path, form), label=label, preprocess=str(folder))

    result = evaluate([Lookup(), Lookup(love="O")], data)

    before, after = result.tables["scores"]
    assert data.first().labels[0, :9].tolist() == [-100, 1, 2, -100, 0, 3, 0, -100, -100]
    # Both find a person too many, and the second cuts Ada Lovelace short. There are 24 words.
    assert (before["entity_f1"], after["entity_f1"]) == pytest.approx((6 / 7, 4 / 7))
    assert (after["accuracy"], after["skipped_labels"]) == (22 / 24, 0)
    assert (after["agreement"], after["entity_agreement"]) == (23 / 24, 3 / 4)
    assert result.measurements[0].name == "entity_f1"


def test_without_labels_only_words_count_and_lost_entities_show(folder):
    data = pipeline.load_data(["in " * 60 + "Rome", "Lovelace"] * 10, preprocess=str(folder))
    changed = Lookup(**{"rome": "O", "##lace": "O", "[CLS]": "B-PER", "[PAD]": "B-PER"})

    result = evaluate([Lookup(), changed], data)

    scores = row(result, "scores", model="model1")
    assert (scores["agreement"], scores["entity_agreement"]) == pytest.approx((61 / 62, 2 / 3))
    assert any("33.3%" in it.reason for it in result.objections["model1"])


def test_tags_numbered_in_another_order_are_refused_with_the_right_one(tmp_path, folder):
    options = {"label": "ner_tags", "preprocess": str(folder)}
    path = saved(tmp_path, "other numbers", SENTENCES * 4)

    with pytest.raises(InputError, match=r"data\.classes=\[0,2,3,1\]"):
        evaluate(Lookup(), pipeline.load_data(path, **options))
    result = evaluate(Lookup(), pipeline.load_data(path, classes=[0, 2, 3, 1], **options))
    assert row(result, "scores")["entity_f1"] == pytest.approx(6 / 7)


def test_conll_text_may_number_its_words_and_must_divide_its_sentences(tmp_path, folder):
    path = tmp_path / "a.conll"
    path.write_text("# id = 1\n1\tin\tO\n2\tRome\tB-LOC\n")
    assert pipeline.load_data(path, preprocess=str(folder)).source.texts_of(0) == ["in Rome"]

    path.write_text("in O\n" * 3000)
    with pytest.raises(InputError, match="blank line"):
        pipeline.load_data(path, preprocess=str(folder))


@pytest.mark.parametrize(("tags", "cause"), [(["O"], "2 words.*1 tags"), (["O", "B-CITY"], "CITY")])
def test_tags_that_do_not_fit_are_refused(tmp_path, folder, tags, cause):
    path = saved(tmp_path, "names", [(["in", "Rome"], tags)])

    with pytest.raises(InputError, match=f"line 1.*{cause}"):
        pipeline.load_data(path, label="ner_tags", preprocess=str(folder))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O I-Y I-X", [(0, 1, "X"), (2, 2, "X"), (4, 4, "Y"), (5, 5, "X")]),
        ("S-X B-X E-X U-X B-Y L-Y", [(0, 0, "X"), (1, 2, "X"), (3, 3, "X"), (4, 5, "Y")]),
        ("X X O X", [(0, 1, "X"), (3, 3, "X")]),
    ],
)
def test_entities_are_read_in_any_usual_scheme(tags, expected):
    assert list(entities(tags.split())) == expected


def word_f1(outputs, targets):
    return f1_score(
        targets[targets >= 0], outputs.argmax(-1)[targets >= 0], labels=[3], average="macro"
    )


def test_a_users_metric_runs_on_texts_of_several_lengths_and_its_fall_is_a_finding(
    tmp_path, folder
):
    path = saved(tmp_path, "names", SENTENCES * 3)
    data = pipeline.load_data(path, label="ner_tags", preprocess=str(folder))

    result = evaluate([Lookup(), Lookup(rome="O")], data, metrics=[word_f1])

    found = row(result, "metrics", model="model1", metric="word_f1")
    assert (found["reference_value"], found["value"], len(data.batches)) == (1, 0, 2)
    assert any(it.code == "score_drop" and "word_f1" in it.message for it in result.findings)


@pytest.mark.parametrize(
    "lists", [([0, 1, 0, 1], [0, 0, 0, 0]), ([3, 1], []), (["B-LOC", "B-PER"], [])]
)
def test_a_texts_list_of_labels_marks_its_tags(tmp_path, folder, lists):
    path = jsonl(tmp_path / "a.jsonl", [{"text": "in Rome", "tags": it} for it in lists])

    data = pipeline.load_data(path, label="tags", preprocess=str(folder))

    assert data.first().labels.tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]


def test_columns_of_labels_take_the_order_of_the_models_names(tmp_path, folder):
    (path := tmp_path / "a.csv").write_text("B-LOC,text,O,I-PER,B-PER\n1,in Rome,0,0,1\n")

    data = pipeline.load_data(path, label=["B-LOC", "O", "I-PER", "B-PER"], preprocess=str(folder))

    assert data.first().labels.tolist() == [[0, 1, 0, 1]]


def test_words_past_the_limit_are_counted_as_skipped(tmp_path, folder):
    options = {"label": "ner_tags", "preprocess": str(folder), "max_length": 12}

    result = evaluate(Lookup(), pipeline.load_data(saved(tmp_path, "names"), **options))

    assert row(result, "scores")["skipped_labels"] == 19 - 10
