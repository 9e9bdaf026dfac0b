"""A tiny BERT in a folder, and pairs of texts in its words."""

import copy
import csv
import json
import random
import shutil

import pytest
import torch

from pipeline.models.hub import huggingface

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", *(f"w{n}" for n in range(30))]
WIDTH = 16


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=40,
        initializer_range=0.2,
    )
    model = transformers.BertModel(config)
    model.embeddings.word_embeddings.weight.data *= 5  # so that the words decide, not their places
    model.save_pretrained(folder)
    tokenizer = transformers.BertTokenizer.from_pretrained(folder, do_lower_case=False)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def bert(bert_folder):
    return huggingface(str(bert_folder))


@pytest.fixture(scope="session")
def states(bert_folder):
    """One text's hidden states, with no padding and none of our code."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_folder)

    def of(model, text):
        with torch.no_grad():
            return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]

    return of


@pytest.fixture(scope="session")
def noisy():
    def of(model, amount):
        changed, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
        for it in changed.parameters():
            it.data += amount * it.std() * torch.randn(it.shape, generator=generator)
        return changed

    return of


@pytest.fixture(scope="session")
def pairs():
    """The score counts shared words. Lengths differ within a pair, and one text recurs."""
    rng, rows = random.Random(0), []
    for number in range(60):
        first = rng.sample(WORDS[6:], 6)
        shared = number % 6
        second = first[:shared] + rng.sample(
            [it for it in WORDS[6:] if it not in first], 6 - shared
        )
        second *= 3 if number % 4 == 0 else 1
        rows.append([" ".join(first), " ".join(second), round(shared + rng.random(), 2)])
    for row in rows[6::6]:
        row[0] = rows[0][0]
    return rows


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory, pairs):
    path = tmp_path_factory.mktemp("pairs") / "pairs.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(pairs)
    return path


@pytest.fixture
def with_config(bert_folder, tmp_path):
    """The same model with the files of sentence-transformers. Modules are (kind, config)."""

    def write(*modules, **files):
        folder = shutil.copytree(bert_folder, tmp_path / "model", dirs_exist_ok=True)
        listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        for number, (kind, config) in enumerate(modules, 1):
            path = f"{number}_{kind}"
            listed.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
            (folder / path).mkdir(exist_ok=True)
            files[f"{path}/config"] = config
        for name, content in {"modules": listed, **files}.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder

    return write
