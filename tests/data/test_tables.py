import csv
import io

import pyarrow
import pytest
import torch
from pyarrow import parquet

from pipeline import InputError, load_data
from tests.data.test_text import read, written

WORDS = ["question", "review", "text", "sentence", "label"]
FEATURES = [[1.5, -2, 300], [0.25, 4, 5]]


@pytest.mark.parametrize("word", WORDS)
@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("message,y\n", {"label": "y"}),
        ("message,y\n", {"label": 1}),
        ("My table\n\ntext,y\n", {"label": "y", "text": "text"}),
        ("", {"label": 1}),
    ],
)
def test_a_cell_that_looks_like_a_columns_name_is_a_sample(word, header, options, tmp_path):
    path = written(tmp_path, f"{header}{word},1\nfine,0\n{word},0\n")

    assert read(path, **options) == ([word, "fine", word], [1, 0, 0])


def test_a_lone_column_keeps_a_cell_that_repeats_its_name(tmp_path):
    assert read(written(tmp_path, "text\nfine\ntext\n"))[0] == ["fine", "text"]


def test_categories_are_not_taken_for_the_text(tmp_path):
    rows = "message,category\nwhere is it,question\nit is great,review\nwhy so late,question\n"
    path, texts = written(tmp_path, rows), ["where is it", "it is great", "why so late"]
    short = written(tmp_path, "message,category\nhi,small talk\nyo,small talk\n", "short.csv")

    assert read(path, label="category", classes=["review", "question"]) == (texts, [1, 0, 1])
    assert read(path, header=True) == (texts, [])
    with pytest.raises(InputError, match=r"data\.text"):
        read(short, header=True)


@pytest.mark.parametrize(
    ("content", "rest"),
    [
        ("great\nnot so good\n", ["not so good"]),
        ("great\nbad,0\ngood,1\n", None),
        ("nice phone,review\nwhy so,question\n", ["why so"]),
    ],
)
def test_a_first_row_in_doubt_is_settled_by_header(content, rest, tmp_path):
    path, first_cells = written(tmp_path, content), [r.split(",")[0] for r in content.splitlines()]

    with pytest.raises(InputError, match=r"data\.header"):
        read(path, text=0)
    assert read(path, text=0, header=False)[0] == first_cells
    assert rest is None or read(path, text=0, header=1)[0] == rest


def test_a_ragged_row_does_not_hide_a_stray_quote(tmp_path):
    texts = ['"so it begins', *(f"row {number}" for number in range(50)), 'a 5"', "last"]
    rows = "".join(f"1\t{text}{chr(9) * (text == 'row 7')}\n" for text in texts)

    assert read(written(tmp_path, f"label\ttext\n{rows}", "x.tsv"), label="label")[0] == texts
    with pytest.raises(InputError, match="line 2"):
        read(written(tmp_path, "\n".join(["text", *texts])))


@pytest.mark.parametrize("closed", [True, False])
def test_a_stray_quote_late_in_a_tsv_swallows_no_row(closed, tmp_path):
    texts = [f"row {number}" for number in range(352)]
    texts[250], texts[301] = '"so it begins', 'and ends"' if closed else "and goes on"
    path = written(tmp_path, "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "x.tsv")

    assert read(path, label="label")[0] == texts
    with pytest.raises(InputError, match=r"line 252.*quote"):
        read(written(tmp_path, path.read_text().replace("\t", ",")), label="label")


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_quoted_cells_keep_their_delimiters_quotes_and_lines(delimiter, quoting, tmp_path):
    texts, content = ['"so" good', "one, two\nthree", "a\tb; c"], io.StringIO()
    rows = [("text", "y"), *((text, 1) for text in texts)]
    csv.writer(content, delimiter=delimiter, quoting=quoting).writerows(rows)

    assert read(written(tmp_path, content.getvalue()), label="y") == (texts, [1, 1, 1])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a,b,c,y\n1.5,-2,300,1\n.25,4,5,0\n", {"label": "y"}),
        ("```csv\nid,a,b,c,y\nk,1.5,-2,300,1\nl,.25,4,5,0\n```\n", {"label": "y"}),
        ("Run 7\n\n1.5,-2,300,1,\n.25,4,5,0,\n", {"label": -1}),
        ("1.5,-2,3e2,1\n0.25,4,5,0\n", {"label": -1}),
        ("Run 7\n,y,a,b,c\n0,1,1.5,-2,300\n1,0,0.25,4,5\n", {"label": "y"}),
        ("a;b;c;y\n1,5;-2;300;1\n0,25;4;5;0\n", {"label": 3}),
        ("0,1,2,3\n1.5,-2,300,1\n.25,4,5,0\n", {"label": 3, "header": True}),
        ("id,c,b,a,y\nk,300,-2,1.5,1\nl,5,4,.25,0\n", {"label": "y", "inputs": ["a", "b", "c"]}),
        ("1.5,-2,300,dog\n.25,4,5,cat\n", {"label": 3, "classes": ["cat", "dog"]}),
    ],
)
def test_a_row_of_numbers_is_a_vector_of_features(content, options, tmp_path):
    (batch,) = load_data(written(tmp_path, content), **options)

    assert batch.inputs[0].dtype == torch.float32
    assert (batch.inputs[0].tolist(), batch.labels.tolist()) == (FEATURES, [1, 0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n1,2\n3,\n", "line 3, column 'b'"),
        ("a,b,c\n1,2,5%\n", "line 2, column 'c'"),
        ("a,b\n1,2\n3,nan\n", "line 3, column 'b'"),
        ("a,b\n1,2\n3,4\nTotal,6\n", "line 4.*total"),
        ('a,b\n1,"1,234"\n', "line 2, column 'b'.*'1,234'"),
        ("a;b\n1.234;2\n1,5;2\n", "line 2.*'1.234'"),
        ("0,1,2\n1.5,2.5,3.5\n", r"data\.header"),
        ("400,410,420\n1.5,2.5,3.5\n", r"data\.header"),
        ("1,?,3\n4,5,6\n", r"data\.header"),
    ],
)
def test_numbers_in_doubt_are_refused_with_their_place(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load_data(written(tmp_path, content))


@pytest.mark.parametrize("cell", ["1,400.25", "1.400,25", "1\xa0400,25", "1400,250"])
def test_a_number_that_can_be_only_one_is_read(cell, tmp_path):
    (batch,) = load_data(written(tmp_path, f"a;b\n{cell};2\n"))

    assert batch.inputs[0].tolist() == [[1400.25, 2]]


def test_parquet_holds_features_lists_or_text(tmp_path):
    def saved(**columns):
        parquet.write_table(pyarrow.table(columns | {"y": [1, 0]}), tmp_path / "x.parquet")
        return tmp_path / "x.parquet"

    for columns in ({"a": [1.5, 0.25], "b": [-2, 4], "c": [300, 5]}, {"x": FEATURES}):
        (batch,) = load_data(saved(**columns), label="y")
        assert (batch.inputs[0].tolist(), batch.labels.tolist()) == (FEATURES, [1, 0])
    assert read(saved(idx=[0, 1], sentence=["żal", "bad"]), label="y") == (["żal", "bad"], [1, 0])
    with pytest.raises(InputError, match=r"x\.parquet"):
        load_data(written(tmp_path, "a,b\n", "x.parquet"))
