"""What a report says of a language model."""

import math

import pytest
import torch
from torch import nn

from pipeline import evaluate
from pipeline.core.results import Result
from pipeline.report.decisions.figures import first
from pipeline.report.decisions.next_step import next_step
from pipeline.report.diff import rules
from pipeline.report.views.render import write_pages
from tests.report.made_up import HOSTILE, in_memory, made


def report_of(chance, offset=0.0, sizes=(), **options):
    """The reference gives both tokens a half, so a chance of 0.7 is a KL of 0.087."""
    logits = {"float": [0.5, 0.5], "small": [chance, 1 - chance]}
    models = {
        k: nn.Embedding.from_pretrained(torch.tensor([it] * 2).log()) for k, it in logits.items()
    }
    models["small"].weight += offset
    ids = (torch.arange(256) % 2).repeat(4, 1)
    small = made("quantize")
    small.tables["sizes"] = [
        {"file_bytes": size, "predicted_kl": kl, "chosen": not at}
        for at, (size, kl) in enumerate(sizes)
    ]
    scores = evaluate(models, ids, task="language_model")
    results = {"float": Result(kind="load_model"), "small": small, "scores": scores}
    return in_memory(results, **options)


def test_the_next_step_is_the_least_size_that_should_meet_the_rule():
    """It is twice as bad as predicted, so 0.03 is not enough."""
    report = report_of(0.7, sizes=[(9e6, 0.0436), (10e6, 0.03), (11.04e6, 0.02), (12e6, 0.01)])

    assert next_step(report, []).command == "quantscope ++stages.small.max_size_mb=11.1"
    assert "max_size_mb" not in str(
        next_step(report_of(0.7, sizes=[(9e6, 0.05), (10e6, 0.04)]), [])
    )


@pytest.mark.parametrize(("chance", "verdict"), [(0.603, "same"), (0.62, "regression")])
def test_diff_goes_by_the_kl_and_not_by_the_logits(chance, verdict):
    """The KL goes from 0.0204 to 0.0217, or to 0.0297."""
    old, new = (first(it, "quality", "small") for it in (report_of(0.6), report_of(chance, 9.0)))

    moves = {it.figure: it for it in rules.moves(old, new, rules.Circumstances())}

    assert moves["kl"].new == pytest.approx(-math.log(4 * chance * (1 - chance)) / 2, 1e-4)
    assert (moves["kl"].verdict, "sqnr_db" in moves) == (verdict, False)


def test_continuations_stand_side_by_side_from_their_first_difference(tmp_path):
    report = report_of(0.6, folder=tmp_path)
    texts = {"text": f"The dog\n{HOSTILE}", "reference_text": "The cat", "common_text": "The "}
    report.results["scores"].tables["continuations"][0] |= texts | {"first_difference": 1}

    write_pages(report)

    page, comment = ((tmp_path / it).read_text() for it in ("index.html", "report.md"))
    assert "<td>The cat<br></td><td>The <mark>dog</mark>" in page
    assert "| The cat | The <b>dog</b><br>" in comment
    assert "<img src=x" not in page
