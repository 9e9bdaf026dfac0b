import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

import pipeline
from pipeline import InputError, load_data
from pipeline.tuning.parts import divide
from tests.helpers import findings


class Head(nn.Module):
    """A module of the user's around an encoder."""

    def __init__(self, body, width):
        super().__init__()
        self.body, self.head = body, nn.Linear(16, width)

    def forward(self, input_ids, attention_mask):
        return self.head(self.body(input_ids, attention_mask).last_hidden_state[:, 0])


def read(data):
    """Each sample's texts and score."""
    samples = ((data.source.texts_of(index), data.source[index]) for index in data.indices)
    return [(*texts, it.annotation and it.annotation.score) for texts, it in samples]


def is_whole(data):
    return set(Counter(index // 2 for index in data.indices).values()) == {2}


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("x.csv", "w1 w2,w3 w4,4.5\nw5 w6,w7 w8,-0.25\n", {"label": 2}),
        ("x.csv", "w1 w2;w3 w4;4,5\r\nw5 w6;w7 w8;-0,25\r\n", {"label": 2, "text": [0, 1]}),
        ("x.csv", "w1 w2,w3 w4,4.5\nw9 w9,,1\nw5 w6,w7 w8,-0.25\n", {"label": 2}),
        ("x.tsv", "4.5\tw1 w2\tw3 w4\n-0.25\tw5 w6\tw7 w8\n", {"label": 0}),
        (
            "x.tsv",
            "id\tsentence_A\tsentence_B\tscore\n1\tw1 w2\tw3 w4\t4.5\n2\tw5 w6\tw7 w8\t-0.25\n",
            {"label": "score"},
        ),
        (
            "x.jsonl",
            '{"sentence1":"w1 w2","sentence2":"w3 w4","score":4.5}\n'
            '{"score":-0.25,"sentence2":"w7 w8","sentence1":"w5 w6"}\n',
            {"label": "score"},
        ),
    ],
)
def test_each_text_is_a_sample_however_the_pairs_were_saved(name, content, options, bert, tmp_path):
    (tmp_path / name).write_text(content)

    data = load_data(tmp_path / name, model=bert, **options)

    assert read(data) == [("w1 w2", 4.5), ("w3 w4", 4.5), ("w5 w6", -0.25), ("w7 w8", -0.25)]


def test_a_first_pair_with_a_spoilt_score_is_not_taken_for_a_header(bert, tmp_path):
    (tmp_path / "x.csv").write_text("w1 w2 w3 w4,w1 w2 w3 w5,#DIV/0!\nw1 w2,w3 w4,1\nw5 w6,w7,2\n")

    with pytest.raises(InputError, match=r"data\.header"):
        load_data(tmp_path / "x.csv", model=bert, label=2)


def scores_of(bert, scores, **options):
    rows = {"text1": ["w1"] * len(scores), "text2": ["w2"] * len(scores), "y": scores}
    return [score for _, score in read(load_data(rows, model=bert, label="y", **options))[::2]]


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ([0.5, "", "n/a", 2], {}, [0.5, None, None, 2]),
        ([-2, -1, 0, 2], {}, [-2, -1, 0, 2]),
        ([-1, 1], {}, [-1, 1]),
        ([-1, 0, 2.5, 5], {}, [None, 0, 2.5, 5]),
        ([-1, 0, 0.5, 1], {}, [-1, 0, 0.5, 1]),
        ([-1, 0, 1], {"ignore_label": -1}, [None, 0, 1]),
        ([-1, 0, 1], {"classes": [-1, 0, 1]}, [0, 1, 2]),
        (["same", "other"], {"classes": ["other", "same"]}, [1, 0]),
    ],
)
def test_scores_keep_their_order(scores, options, expected, bert):
    assert scores_of(bert, scores, **options) == expected


@pytest.mark.parametrize("scores", [[-1, 0, 1], ["same", "other"], [1.5, "4/5"]])
def test_scores_of_no_clear_order_are_refused(scores, bert):
    with pytest.raises(InputError, match=r"data\.classes"):
        scores_of(bert, scores)


def test_no_split_limit_or_part_of_tuning_parts_a_pair(bert, pairs_file):
    def load(**options):
        return load_data(pairs_file, model=bert, label=2, **options)

    splits = [load(split=split) for split in ("train", "calibration", "eval")]
    limited = [load(limit=7), load(split="train", limit=7)]
    parts = divide(load(), None, None, 1)

    assert [it.samples for it in (*splits, *limited)] == [72, 18, 30, 14, 14]
    assert all(map(is_whole, (*splits, *limited, parts.calibration, parts.search, parts.holdout)))


def test_a_text_that_recurs_in_another_pair_is_no_overlap(bert, pairs_file):
    fitted, held_out = (
        load_data(pairs_file, model=bert, label=2, split=split) for split in ("train", "eval")
    )
    model = pipeline.load_model(bert)
    model.provenance = replace(model.provenance, fitted_on=frozenset(fitted.digests))

    assert {it[0] for it in read(fitted)} & {it[0] for it in read(held_out)}
    assert not findings(pipeline.evaluate([bert, model], held_out), "data_overlap")
    assert findings(pipeline.evaluate([bert, model], fitted), "data_overlap")


def test_a_classifier_on_an_embedding_models_body_gets_one_sequence(bert, with_config):
    import transformers

    folder = with_config(("Pooling", {"pooling_mode": "mean"}))
    cross_encoder = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    rows = {"text1": ["w0"], "text2": ["w1"], "y": [1]}

    class RewardModel(type(cross_encoder)):
        """Named as a class of transformers with no head is."""

    own = RewardModel(cross_encoder.config)
    for model in (cross_encoder, own, Head(bert, 2), pipeline.load_model(Head(bert, 1)), None):
        (batch,) = load_data(rows, model=model, preprocess=folder, label="y", max_length=5)
        assert batch.inputs[0].tolist() == [[2, 6, 3, 7, 3]]
        assert batch.labels.tolist() == [1]


def test_a_module_that_pools_by_itself_gets_each_text_alone(bert, bert_folder, pairs_file):
    model = Head(bert, 16)

    data = load_data(pairs_file, model=model, preprocess=bert_folder, label=2)

    assert data.samples == 120
    assert pipeline.evaluate([model], data).summary["task"] == "embedding"


def test_a_model_that_shows_nothing_is_told_of_the_option(bert, bert_folder, pairs_file):
    model = Head(bert, 12)
    options = {"model": model, "preprocess": bert_folder, "label": 2, "text": [0, 1]}

    with pytest.raises(InputError, match=r"data\.pairs=apart"):
        pipeline.evaluate([model], load_data(pairs_file, **options), task="embedding")
    apart = load_data(pairs_file, pairs="apart", **options)
    assert pipeline.evaluate([model], apart, task="embedding").tables["scores"][0]["spearman"]


def test_the_config_cuts_lowers_and_prompts_each_text(with_config):
    folder = with_config(
        ("Pooling", {"pooling_mode": "mean"}),
        sentence_bert_config={"max_seq_length": 5, "do_lower_case": True},
        config_sentence_transformers={"prompts": {"q": "query "}, "default_prompt_name": "q"},
    )

    def ids(**options):
        return load_data(["W0 W1 W2 W3"], preprocess=folder, **options).first().inputs[0].tolist()

    assert ids() == [[2, 5, 6, 7, 3]]
    assert ids(prompt="") == [[2, 6, 7, 8, 3]]
    assert ids(max_length=8) == [[2, 5, 6, 7, 8, 9, 3, 0]]


def test_a_config_that_is_not_whole_is_refused(with_config):
    folder = with_config(("Pooling", {}))
    (folder / "1_Pooling" / "config.json").unlink()

    with pytest.raises(InputError, match=r"1_Pooling/config\.json"):
        load_data(["w0"], preprocess=folder)


def test_an_embedding_model_loses_the_head_that_its_config_still_names(with_config):
    from pipeline.models.hub import huggingface

    folder = with_config(("Pooling", {"pooling_mode": "mean"}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))

    output = huggingface(str(folder))(torch.tensor([[2, 6, 3]]))

    assert output[0].shape == (1, 3, 16)


def test_scored_pairs_that_were_read_without_the_model_are_told_of_it(
    bert, bert_folder, pairs_file
):
    data = load_data(pairs_file, preprocess=bert_folder, label=2, text=[0, 1])

    with pytest.raises(InputError, match=r"data\.pairs=apart"):
        pipeline.evaluate([bert], data)
