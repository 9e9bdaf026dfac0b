"""Tiny Hugging Face models in folders, as `save_pretrained` leaves them."""

import pytest
import torch

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", ",", "cafe", '"', ";"]


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("text_model")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS),
        dim=8,
        hidden_dim=8,
        n_layers=1,
        n_heads=2,
        max_position_embeddings=40,
        initializer_range=0.5,
        id2label={0: "NEGATIVE", 1: "POSITIVE"},
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def text_model(text_folder):
    from pipeline.models.hub import huggingface

    return huggingface(str(text_folder))


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    import transformers

    from pipeline.models.hub import huggingface

    folder = tmp_path_factory.mktemp("image_model")
    config = transformers.ViTConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
        id2label={0: "zebra", 1: "tabby, tabby cat", 2: "Ant"},
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    return huggingface(str(folder))
