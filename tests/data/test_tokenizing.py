"""Texts reach a Hugging Face model as they would alone, through its own tokenizer."""

import copy
import json
import pickle
import shutil
import traceback

import pytest
import torch
import transformers
from torch import nn

import pipeline
from pipeline import InputError, load_data
from pipeline.data.model_facts import NamedModel
from pipeline.models import hub

TEXTS = ["good", "bad film , good cafe", "film bad"]
SMALL = {"vocab_size": 12, "initializer_range": 0.5}


def tokenizer(folder, **options):
    options["model_input_names"] = ["input_ids", "attention_mask"]
    return transformers.BertTokenizer.from_pretrained(folder, **options)


def gpt2(kind, **options):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, **SMALL, **options)
    config.use_cache = False
    return getattr(transformers, f"GPT2{kind}")(config).eval()


class LastPosition(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = gpt2("LMHeadModel")

    def forward(self, input_ids, attention_mask):
        return {"logits": self.net(input_ids, attention_mask=attention_mask).logits[:, -1]}


@pytest.mark.parametrize("max_length", [None, 12])
@pytest.mark.parametrize(
    ("build", "side"),
    [
        (lambda: gpt2("LMHeadModel"), "left"),
        (lambda: gpt2("ForSequenceClassification"), "right"),
        (lambda: gpt2("ForSequenceClassification", pad_token_id=11), "left"),
        (LastPosition, "left"),
    ],
    ids=["language model", "no pad token", "another pad token", "wrapped"],
)
def test_gpt2_gives_what_it_gives_for_each_text_alone(build, side, max_length, text_folder):
    model, words = build(), tokenizer(text_folder, padding_side=side)
    texts = [*TEXTS, "bad film"]

    data = load_data(
        texts, model=model, preprocess=words, max_length=max_length, batch_size=8, prompt=""
    )

    for indices, batch in zip(data.batches, data, strict=True):
        logits = model(**dict(zip(batch.names, batch.inputs, strict=True)))["logits"]
        for index, found in zip(indices, logits, strict=True):
            (alone,) = model(**words(texts[index], return_tensors="pt"))["logits"]
            torch.testing.assert_close(found[: len(alone)], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_eager", [True, False])
def test_roberta_is_cut_at_the_positions_that_it_really_has(is_eager, text_folder, tmp_path):
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.RobertaConfig(max_position_embeddings=22, **sizes, **SMALL)
    model = transformers.RobertaModel(config)
    config.save_pretrained(tmp_path)
    tokenizer(text_folder).save_pretrained(tmp_path)

    data = load_data(["good " * 99], model=model if is_eager else None, preprocess=tmp_path)

    assert model(*data.first().inputs).last_hidden_state.shape == (1, 20, 4)


@pytest.fixture
def two_versions(text_folder, tmp_path):
    """In the subfolder `v2`, "good" is token 6 and not 5. `bare` holds no tokenizer."""
    root = shutil.copytree(text_folder, tmp_path / "model")
    shutil.copytree(text_folder, root / "bare", ignore=shutil.ignore_patterns("tok*", "vocab*"))
    shutil.copytree(root / "bare", root / "v2")
    words = (root / "vocab.txt").read_text().replace("good\nbad", "bad\ngood")
    (root / "v2" / "vocab.txt").write_text(words)
    return str(root)


def first_token(**options):
    return load_data(["good"], **options).first().inputs[0][0, 1].item()


def test_a_subfolder_gives_its_own_tokenizer_or_else_the_roots(two_versions):
    second, bare = (hub.huggingface(two_versions, subfolder=name) for name in ("v2", "bare"))

    assert first_token(model=pipeline.load_model(copy.deepcopy(second))) == 6
    assert first_token(model=NamedModel(None, two_versions, {"subfolder": "v2"})) == 6
    assert first_token(model=bare) == 5


def test_a_revision_gives_its_own_tokenizer(two_versions, tmp_path):
    repository = tmp_path / "cache" / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, folder in (("main", "a" * 40, ""), ("v2", "b" * 40, "/v2")):
        shutil.copytree(two_versions + folder, repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)
    cached = {"cache_dir": str(repository.parent), "local_files_only": True}

    models = [hub.huggingface("some/model", revision=name, **cached) for name in ("v2", "main")]

    assert [first_token(model=model) for model in models] == [6, 5]


def test_a_token_reaches_the_image_processor_and_nothing_else(image_model, tmp_path, monkeypatch):
    folder = str(shutil.copytree(image_model.name_or_path, tmp_path / "model"))
    model = hub.huggingface(folder, token="hf_private\n", trust_remote_code=True)
    (tmp_path / "a.png").touch()
    seen = {}

    def refuse(name, **options):
        seen.update(options)
        raise ValueError(f"Illegal header value {options['token']!r}")

    monkeypatch.setattr(transformers.AutoImageProcessor, "from_pretrained", refuse)
    with pytest.raises(InputError) as refusal:
        load_data(tmp_path / "a.png", model=model)

    assert seen == {"token": "hf_private\n", "trust_remote_code": True}
    assert "hf_private" not in "".join(traceback.format_exception(refusal.value))
    assert b"hf_private" not in pickle.dumps(model)


def test_trust_in_the_models_code_does_not_reach_another_tokenizer(text_folder, tmp_path):
    own_code = {"auto_map": {"AutoTokenizer": ["mine.Words", None]}, "tokenizer_class": "Words"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own_code))
    (tmp_path / "mine.py").write_text("raise SystemExit")
    model = hub.huggingface(str(text_folder), trust_remote_code=True)

    with pytest.raises(InputError, match="trust_remote_code=true"):
        load_data(["good"], model=model, preprocess=tmp_path)
