"""`+experiment=llm`, from a saved model and a text to the report."""

import onnxruntime
import pytest
import torch

import pipeline
from pipeline.cli.main import main
from pipeline.report.store.files import read_report
from tests import characters, language_models
from tests.helpers import row


@pytest.mark.slow
def test_the_command_saves_a_model_of_that_size_and_holds_it_to_a_limit(tmp_path):
    module, text = language_models.llama(num_hidden_layers=1), tmp_path / "text.txt"
    for it in (module, characters.tokenizer()):
        it.save_pretrained(tmp_path / "model")
    ids = language_models.tokens(1, 40 * 16)["input_ids"][0].clamp(5, 66)
    text.write_text(characters.text_of(ids))
    given = ["+experiment=llm", "model=huggingface", f"model.name={tmp_path}/model", "data=custom"]
    given += [f"data.path={text}", "data.max_length=16", "data.limit=20", f"output_root={tmp_path}"]
    given += ["++stages.quantized.max_size_mb=0.052", "++limits.max.kl=1e-5", "~stages.timing"]

    assert main(given) == 3

    report = read_report(tmp_path / "llm/v0001")
    (candidate,) = report.manifest.candidates
    file = report.folder / candidate.file
    assert (candidate.decision, file.stat().st_size <= 52_000) == ("reject", True)
    assert all((file.parent / it).exists() for it in ("recipe.yaml", "tokenizer.json"))
    outputs = [it.name for it in onnxruntime.InferenceSession(file).get_outputs()]
    assert outputs == ["logits", "present.0.key", "present.0.value"]
    options = {"max_length": 16, "split": "rest", "calibration_size": 16, "limit": 20}
    held_out = pipeline.load_data(text, preprocess=tmp_path / "model", model=module, **options)
    windows = torch.cat([it.token_ids for it in held_out])
    expected = module(windows).logits.detach().log_softmax(-1)
    found = pipeline.load_model(file).step(windows)[0].log_softmax(-1)
    kl = float((expected.exp() * (expected - found)).sum(-1).mean())
    scores = report.results["scores"]
    assert row(scores, "scores", model="quantized")["tokens"] == 20 * 16
    assert row(scores, "metrics", model="quantized", metric="kl")["value"] == pytest.approx(
        kl, 0.01
    )
    assert len(report.results["blame"].tables["layers"]) == 7 + 2  # with the embedding and the head
