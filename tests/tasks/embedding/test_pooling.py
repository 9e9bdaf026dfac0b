import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import pipeline
from pipeline import InputError, load_data
from pipeline.models.hub import huggingface
from pipeline.quantize.losses import choose_loss
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence

TEXTS = ["w1 w2 w3", "w4 w5 w6 w7 w8", "w9"]


def set_up(module, source=TEXTS, task="auto", output=None, **options):
    model = pipeline.load_model(module)
    return choose_task(task, Evidence.of(model, load_data(source, model=model, **options), output))


def vectors(task):
    return task.decode(task.evidence.outputs[task.paths[0]], task.evidence.batch)


def assert_pooled(task, expected):
    torch.testing.assert_close(vectors(task), functional.normalize(torch.stack(expected), dim=1))


def by_position(states):
    weights = torch.arange(1.0, len(states) + 1)
    return weights @ states / weights.sum()


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda it: it.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda it: it[0]),
        ({"pooling_mode": "max"}, lambda it: it.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda it: it[-1]),
        ({"pooling_mode": "weightedmean"}, by_position),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_cls_token": True},
            lambda it: torch.cat([it[0], it.sum(0) / len(it) ** 0.5]),
        ),
    ],
)
def test_pooling_follows_the_config(config, pool, with_config, bert, states):
    task = set_up(huggingface(str(with_config(("Pooling", config)))))

    assert (task.name, list(task.paths)) == ("embedding", ["last_hidden_state"])
    assert set(task.unused) == {"pooler_output"}
    assert_pooled(task, [pool(states(bert, text)) for text in TEXTS])


def test_without_a_config_it_is_the_mean_unless_the_setting_says(bert, states):
    first = {"name": "embedding", "pooling": "cls"}

    assert_pooled(set_up(bert), [states(bert, text).mean(0) for text in TEXTS])
    assert_pooled(set_up(bert, task=first), [states(bert, text)[0] for text in TEXTS])


def test_a_mask_is_found_among_inputs_with_no_names(bert, states):
    ids, mask, _ = load_data(TEXTS, model=bert).first().inputs

    task = set_up(bert, (ids, mask), inputs=[0, 1])

    assert_pooled(task, [states(bert, text).mean(0) for text in TEXTS])


def test_a_dense_module_and_a_prompt_that_is_not_pooled(with_config, bert, states):
    folder = with_config(
        ("Pooling", {"pooling_mode": "mean", "include_prompt": False}),
        ("Dense", {"activation_function": "torch.nn.modules.activation.Tanh"}),
        ("Normalize", {}),
        config_sentence_transformers={"prompts": {"q": "query "}, "default_prompt_name": "q"},
    )
    linear = nn.Linear(16, 4).requires_grad_(False)
    save_file(linear.state_dict(prefix="linear."), folder / "2_Dense" / "model.safetensors")

    task = set_up(huggingface(str(folder)))

    assert_pooled(task, [linear(states(bert, f"query {it}")[2:].mean(0)).tanh() for it in TEXTS])


def test_vectors_keep_their_length_where_similarity_is_the_dot_product(with_config, bert, states):
    settings = {"similarity_fn_name": "dot", "truncate_dim": 10}
    folder = with_config(
        ("Pooling", {"pooling_mode": "cls"}), config_sentence_transformers=settings
    )

    expected = torch.stack([states(bert, text)[0, :10] for text in TEXTS])
    torch.testing.assert_close(vectors(set_up(huggingface(str(folder)))), expected)


def test_a_module_that_cannot_be_followed_gives_no_wrong_vectors(with_config):
    model = huggingface(str(with_config(("LSTM", {}), ("Pooling", {"pooling_mode": "mean"}))))

    assert set_up(model).name == "none"
    with pytest.raises(InputError, match="LSTM"):
        set_up(model, task="embedding")


def test_qat_distils_the_pooled_vectors_though_the_pairs_have_scores(bert, noisy, states):
    student, rows = noisy(bert, 0.1), {"text1": TEXTS[:1], "text2": TEXTS[1:2], "y": [0.5]}
    data = load_data(rows, model=bert, label="y")

    def run(model, batch):
        return model(**dict(zip(batch.names, batch.inputs, strict=True)))

    name, loss = choose_loss("auto", pipeline.load_model(bert), data, lambda it: run(bert, it))

    one, other = (
        functional.normalize(torch.stack([states(model, it).mean(0) for it in TEXTS[:2]]), dim=1)
        for model in (bert, student)
    )
    found = loss(run(student, data.first()), data.first())
    assert name == "distill" and found.requires_grad
    assert found.item() == pytest.approx((one - other).square().mean().item(), rel=1e-3)


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "path"),
    [
        (lambda x: {"image_embeds": x, "last_hidden_state": x[:, None]}, "image_embeds"),
        (lambda x: {"token_embeddings": x[:, None], "sentence_embedding": x}, "sentence_embedding"),
        (lambda x: {"pooler_output": x[:, :, None, None]}, "pooler_output"),
        (lambda x: functional.normalize(x, dim=1), ""),
        (lambda x: x, None),
        (lambda x: (100 * x).softmax(1), None),
        (lambda x: functional.normalize(x[:, :4], dim=1), None),
        (lambda x: {"embedding": x, "logits": x + 1}, None),
        (lambda x: {"embedding": x, "answer": x[:, :3]}, None),
        (lambda x: (functional.normalize(x, dim=1), x[:, :3]), None),
        (lambda x: (functional.normalize(x, dim=1), x[:, None]), "0"),
        (lambda x: {"image_embeddings": x.reshape(-1, 2, 4, 4)}, None),
    ],
)
def test_auto_knows_a_pooled_vector(function, path):
    x = torch.randn(4, 32)

    task = set_up(Returns(function), x)

    assert (task.paths[0] if task.name == "embedding" else None) == path
    if path is not None:
        assert_pooled(task, list(x))


def test_a_head_beside_the_embedding_is_no_by_product():
    model = Returns(lambda x: {"embedding": x, "hidden_states": x[:, None], "answer": x[:, :3]})

    assert set_up(model, torch.randn(4, 32), task="embedding").unused == {"hidden_states"}


def test_image_models_without_a_classifier():
    import timm
    import transformers

    x = torch.randn(2, 3, 32, 32)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    net = timm.create_model("test_resnet", num_classes=0).eval()
    dino = transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).eval()
    vit = transformers.ViTModel(transformers.ViTConfig(intermediate_size=8, **sizes)).eval()

    with torch.no_grad():
        assert_pooled(set_up(net, x), list(net(x)))
        assert_pooled(set_up(dino, x), list(dino(x).pooler_output))
        assert_pooled(set_up(vit, x), list(vit(x).last_hidden_state[:, 0]))
