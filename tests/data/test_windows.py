"""Text for a language model, with a tokenizer whose tokens are characters."""

import json
import random

import numpy as np
import pytest

from pipeline import InputError, load_data
from pipeline.data.text import windows
from pipeline.shipping.findings import calibration_findings
from tests import characters, language_models
from tests.characters import START, TEMPLATE, ids, text_of


@pytest.fixture(scope="module")
def read():
    model = language_models.llama(max_position_embeddings=1024)

    def read(source, adds_start=False, template=None, **options):
        tokenizer = characters.tokenizer(adds_start, template)
        return load_data(source, model=model, preprocess=tokenizer, **options)

    return read


def rows(data):
    return [row for batch in data for row in batch.token_ids.tolist()]


def prose(tmp_path, length):
    path = tmp_path / "text.txt"
    path.write_text("".join(random.Random(0).choices("abcdef \n", k=length)))
    return path


def json_lines(tmp_path, *entries):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, entries)))
    return path


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_running_text_keeps_its_blank_lines_and_spaces(read, tmp_path, encoding, end):
    (tmp_path / "a.txt").write_text(" ab \n\n\ncd\n e\nfg", encoding, newline=end)

    data = read(tmp_path / "a.txt", max_length=4)

    assert list(map(text_of, rows(data))) == [" ab ", "\n\n\nc", "d\n e"]
    assert data.batch_size == 1
    assert data.first().named["attention_mask"].all()


def test_a_start_token_takes_the_first_place_of_each_window(read, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefgh")

    found = rows(read(tmp_path / "a.txt", adds_start=True, max_length=4))

    assert found == [[START, *ids("abc")], [START, *ids("efg")]]


def test_documents_are_parted_by_the_end_token_and_read_once(read, tmp_path):
    texts = ["abc", "", "de", "abc", "fghi"]
    table = json_lines(tmp_path, *({"id": n, "text": it} for n, it in enumerate(texts)))

    for source in (texts, table):
        assert list(map(text_of, rows(read(source, max_length=6)))) == ["abc</s>de", "</s>fghi</s>"]


@pytest.mark.parametrize(
    "entry",
    [
        {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}]},
        {"prompt": "hi", "completion": "ho"},
        {"instruction": "hi", "input": "", "output": "ho"},
        {
            "prompt": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
            "completion": [{"role": "assistant", "content": "ho"}],
        },
    ],
)
def test_conversations_go_through_the_chat_template(read, tmp_path, entry):
    path = json_lines(tmp_path, entry)

    assert list(map(text_of, rows(read(path, template=TEMPLATE)))) == ["u:hi</s>a:ho</s>"]
    with pytest.raises(InputError, match=r"line 1 .* no chat template"):
        read(path)


def test_a_turn_without_a_role_is_refused_by_its_line(read, tmp_path):
    good = {"messages": [{"role": "user", "content": "hi"}]}

    with pytest.raises(InputError, match=r"line 2: .*`role`"):
        read(json_lines(tmp_path, good, {"messages": ["hi"]}), template=TEMPLATE)


@pytest.mark.parametrize(("tokens", "length"), [(9000, 512), (5000, 256), (450, 32)])
def test_a_short_text_gets_shorter_windows_that_no_two_splits_share(read, tmp_path, tokens, length):
    path = prose(tmp_path, tokens)

    one, other = (rows(read(path, split=it, calibration_size=16)) for it in ("calibration", "rest"))

    assert sorted(one + other) == sorted(rows(read(path)))
    assert (len(one + other), len(one[0])) == (tokens // length, length)
    assert len(other) >= 4


@pytest.mark.parametrize("options", [{"split": "eval"}, {"max_length": 64, "split": "eval"}])
def test_a_text_too_short_to_split_is_refused(read, tmp_path, options):
    with pytest.raises(InputError, match="gives 90 tokens"):
        read(prose(tmp_path, 90), **options)


def test_only_the_start_of_a_large_file_is_read(read, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_MOST_BYTES", 100)
    path = prose(tmp_path, 2000)
    start = path.read_text()[:100]
    assert read(path, max_length=10, limit=15).samples == 15
    path.write_bytes(path.read_bytes() + b"\0 no text")

    assert "".join(map(text_of, rows(read(path, max_length=10)))) == start


def test_labelled_texts_stay_single_samples(read, tmp_path):
    path = json_lines(tmp_path, {"text": "abc", "y": 0}, {"text": "de", "y": 1})

    assert read(path, label="y").first().labels.tolist() == [0, 1]


@pytest.mark.parametrize(("count", "severities"), [(16, []), (8, ["info"]), (3, ["warning"])])
def test_calibration_is_counted_in_tokens(tmp_path, count, severities):
    tokens = np.random.default_rng(0).integers(90, size=(count, 512))
    np.savez(tmp_path / "a.npz", input_ids=np.concatenate([tokens, tokens]))

    data = load_data(tmp_path / "a.npz", model=language_models.llama())

    assert data.batch_size == 1
    assert [it.severity for it in calibration_findings("m", data)] == severities


def test_a_tokenizer_that_is_not_the_models_is_refused(tmp_path):
    model, path = language_models.llama(vocab_size=16), prose(tmp_path, 64)

    with pytest.raises(InputError, match=f"token {ids('f')[0]}, .* only 16"):
        load_data(path.rename(tmp_path / "a.raw"), model=model, preprocess=characters.tokenizer())
