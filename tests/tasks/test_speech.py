"""Word error rates, and the decoding that they come from."""

import copy
import functools
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import pipeline
from pipeline.core.errors import InputError
from pipeline.data.audio.greedy import Greedy
from pipeline.models.hub import huggingface
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.fusion import fuse
from pipeline.quantize.losses import choose_loss
from pipeline.quantize.onnx_export import to_onnx
from pipeline.tasks.base import Answer
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence
from pipeline.tasks.speech import drafts
from pipeline.tasks.speech.words import Transcript, compared_words, word_errors
from tests.recipes import minmax
from tests.speech_models import END, ENGLISH, GERMAN, LETTERS, PLAIN, START, TRANSCRIBE, write_clips


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="module")
def whisper(whisper_folder, clips):
    module = huggingface(str(whisper_folder))
    model = pipeline.load_model(module)
    data = pipeline.load_data(clips, model=model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(whisper_folder)
    return SimpleNamespace(module=module, model=model, data=data, tokenizer=tokenizer)


def transcribed(model, data, reference=None, task="auto"):
    task = choose_task(task, Evidence.of(reference or model, data))
    answers = (Answer(task, model, it, [], model.run(it)) for it in data)
    return [text for answer in answers for text in answer.predictions]


def metrics(result, model="model1"):
    return {row["metric"]: row for row in result.tables["metrics"] if row["model"] == model}


def edit_distance(one, other):
    @functools.cache
    def between(a, b):
        if not a or not b:
            return a + b
        kept = between(a - 1, b - 1) + (one[a - 1] != other[b - 1])
        return min(kept, between(a - 1, b) + 1, between(a, b - 1) + 1)

    return between(len(one), len(other))


def test_word_errors_are_the_edit_distance():
    draw = random.Random(0)
    pairs = [[draw.choices("abc", k=draw.randrange(7)) for _ in range(2)] for _ in range(100)]

    rows = word_errors(*([Transcript(" ".join(it[side])) for it in pairs] for side in (0, 1)))

    assert rows.tolist() == [[edit_distance(*pair), len(pair[1])] for pair in pairs]


@pytest.mark.parametrize(
    ("written", "label", "row"),
    [
        ("IT'S ILL DISPOSED", "\u201cIt\u2019s ill-disposed.\u201d", [0, 3]),
        ("its", "it's", [1, 1]),
        ("今天下雨", "今天下雪。", [1, 4]),
        ("नमस्ते दुनिया", "नमस्ते दुनिया।", [0, 2]),
        ("anything", "", [0, 0]),
    ],
)
def test_both_sides_are_normalised_alike(written, label, row):
    assert word_errors([Transcript(written)], [label]).tolist() == [row]


class Speller(nn.Module):
    """Gives the frames that it is told to, by the clip's length. `_` is the blank."""

    def __init__(self, *frames):
        super().__init__()
        self.frames = dict(zip((8000, 11_200, 9600), frames, strict=True))

    def forward(self, input_values):
        frames = self.frames[input_values.shape[1]].ljust(16, "_")
        tokens = [0 if it == "_" else LETTERS.index(it) for it in frames]
        return 30 * nn.functional.one_hot(torch.tensor([tokens]), len(LETTERS)).float()


@pytest.fixture
def spoken(ctc_folder, tmp_path):
    def read(*texts):
        rows = "".join(f"{number}.wav\t{text}\n" for number, text in enumerate(texts))
        (write_clips(tmp_path) / "t.tsv").write_text(f"file\ttext\n{rows}")
        return pipeline.load_data(tmp_path, label="t.tsv", preprocess=str(ctc_folder))

    return read


RIGHT = Speller("AAL_LL||WE_L_L", "_N_O", "GO|ON|A|BIT")


def test_the_rate_is_of_all_words_together(spoken):
    data = spoken("All well.", "No!", "Go on a lot")
    worse = Speller("ALL|WEL_L", "A|B|C", "GO|A|BIT")  # "al well"; 3 errors; "on" is lost

    result = pipeline.evaluate([RIGHT, worse], data)

    wer, changed = metrics(result)["wer"], metrics(result)["transcript_wer"]
    assert result.summary["task"] == "speech" and not wer["higher_is_better"]
    assert [wer[it] for it in ("reference_value", "value", "drop")] == pytest.approx(
        [1 / 7, 6 / 7, 5 / 7]
    )
    assert wer["drop_low"] < 5 / 7 < wer["drop_high"] and wer["high"] > 1
    assert changed["value"] == changed["drop"] == pytest.approx(5 / 7)


def same_text(outputs, targets):
    return sum(it.lower() == other for it, other in zip(outputs, targets, strict=True)) / 3


def test_a_users_metric_gets_the_transcripts(spoken):
    data, worse = spoken("all well", "no", "go on a lot"), Speller("ALL", "NO", "GO")

    found = metrics(pipeline.evaluate([RIGHT, worse], data, metrics=[same_text]))["same_text"]

    assert (found["reference_value"], found["value"]) == pytest.approx((2 / 3, 1 / 3))


def test_a_clip_with_no_transcript_is_skipped_and_counted(spoken):
    result = pipeline.evaluate([RIGHT, RIGHT], spoken("all ill", "", "go on a bit"))

    assert metrics(result)["wer"]["value"] == pytest.approx(1 / 6)
    assert result.tables["scores"][1]["skipped_labels"] == 1


def test_the_labels_of_other_clips_vouch_for_nothing(spoken):
    result = pipeline.evaluate([RIGHT, Speller("", "", "")], spoken("x y", "z", "x y z z"))

    assert metrics(result)["wer"]["value"] == 1 and metrics(result)["wer"]["drop"] is None
    assert "labels_unfit" in [it.code for it in result.findings]


def test_without_labels_other_words_reject_a_model_whose_logits_look_close(ctc_folder, tmp_path):
    class Offset(Speller):
        def forward(self, input_values):
            return super().forward(input_values) + 1000

    data = pipeline.load_data(write_clips(tmp_path), preprocess=str(ctc_folder))

    result = pipeline.evaluate([Offset(*["A|B"] * 3), Offset(*["C|D"] * 3)], data)

    assert metrics(result)["sqnr_db"]["value"] > 40 and metrics(result)["wer"]["value"] is None
    assert result.objections["model1"][0].decision == "reject"


def test_a_silent_reference_gives_no_rate(spoken):
    silent = Speller("", "", "")

    changed = metrics(pipeline.evaluate([silent, silent], spoken("a", "b", "c")))["transcript_wer"]

    assert changed["value"] is None and changed["reason"]


def test_the_ctc_loss_is_that_of_transformers(ctc_folder, spoken):
    module, data = huggingface(str(ctc_folder)), spoken("It's, é well!", "b", "c")
    batch = data.first()

    name, loss = choose_loss("auto", pipeline.load_model(module), data)

    labels = torch.tensor([[LETTERS.index(it) for it in "IT'S|WELL"]])
    expected = module(*batch.inputs, labels=labels).loss / 9
    assert name == "ctc"
    torch.testing.assert_close(loss(module(*batch.inputs), batch), expected)


@pytest.mark.parametrize("frames", ["NO", "NO|"])
def test_a_right_transcript_has_no_loss_with_or_without_a_last_space(frames, spoken):
    module, data = Speller(*[frames] * 3), spoken("No.", "no", "no")

    _, loss = choose_loss("auto", pipeline.load_model(module), data)

    assert loss(module(*data.first().inputs), data.first()) < 1e-6


def test_layers_are_ranked_by_the_best_tokens_lead(spoken):
    data = spoken("a", "b", "c")
    task = choose_task("speech", Evidence.of(pipeline.load_model(RIGHT), data))
    expected = {"": torch.tensor([[[1.0, 9, 0, 7, 5, 0, 3]]])}

    shifted = task.ranked_outputs({"": expected[""] + 100}, expected, data.first())

    assert shifted[""].flatten().tolist() == pytest.approx([2, 4, 6, 8, 9 - math.log(2)], abs=1e-4)


@pytest.mark.parametrize("language", [None, "de"])
def test_whisper_writes_what_generate_does(language, whisper):
    features = torch.cat([batch.inputs[0] for batch in whisper.data])
    generated = whisper.module.generate(features, do_sample=False, num_beams=1, language=language)

    found = transcribed(whisper.model, whisper.data, task={"name": "speech", "language": language})

    expected = whisper.tokenizer.batch_decode(generated, skip_special_tokens=True)
    assert found == [it.strip() for it in expected] and all(found)


def naive(model, batch):
    """A run for each token, by the rules of the tiny Whisper's config."""

    def logits(tokens):
        inputs = batch.inputs[0], torch.tensor([tokens])
        return next(iter(model.run(replace(batch, inputs=inputs)).values()))[0, -1].clone()

    first = logits([START])
    tokens = [START, ENGLISH if first[ENGLISH] >= first[GERMAN] else GERMAN, TRANSCRIBE, PLAIN]
    while len(tokens) < 16 and tokens[-1] != END:
        scores = logits(tokens)
        scores[[3, *range(START, PLAIN + 1), *[END, 5] * (len(tokens) == 4)]] = -math.inf
        tokens.append(int(scores.argmax()))
    return tokens


def test_the_decoder_is_calibrated_on_the_models_own_transcript(whisper):
    for batch in whisper.data:
        assert batch.inputs[1].tolist() == [naive(whisper.model, batch)[:-1]]


@pytest.mark.slow
def test_every_form_decodes_as_with_a_run_for_each_token(whisper, whisper_folder, clips):
    data = whisper.data
    coarse = minmax(**{"activations": {"calibration": "percentile", "percentile": 90}})
    graph = calibrate(fuse(whisper.model, data), data, coarse)
    exported = to_onnx(graph, data)
    dynamic = pipeline.load_model(torch.ao.quantization.quantize_dynamic(whisper.module))

    for model in (graph, exported, dynamic):
        tokens = [naive(model, batch) for batch in data]
        expected = [
            it.strip() for it in whisper.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        ]
        assert transcribed(model, data, whisper.model) == expected
        assert expected != transcribed(whisper.model, data)
    # As the reference, the file has only the folder to go by.
    own = pipeline.load_data(clips, model=exported, preprocess=str(whisper_folder))
    assert [it.inputs[1][0].tolist() for it in own] == [naive(exported, it)[:-1] for it in data]


def test_a_decoder_whose_mask_leaks_is_not_shown_the_references_transcript(whisper):
    leaky = copy.deepcopy(whisper.module)  # as where a quantizer's range has clipped the mask
    leaky.proj_out.register_forward_pre_hook(lambda _, it: it[0] + 2 * it[0][:, -1:])
    model = pipeline.load_model(leaky)

    tokens = [naive(model, batch) for batch in whisper.data]

    expected = whisper.tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert transcribed(model, whisper.data, whisper.model) == [it.strip() for it in expected]


class Scripted:
    """A causal model whose next token is a function of those so far. 0 starts, and 1 ends."""

    greedy = Greedy(prompt=[0], ends=[1], longest=448)

    def __init__(self, following):
        self.following, self.runs = following, 0

    def __call__(self, tokens):
        self.runs += 1
        chosen = [self.following(tokens[: n + 1]) for n in range(len(tokens))]
        return nn.functional.one_hot(torch.tensor(chosen), 1000).float()

    def decoded(self, draft):
        return drafts.decode(self.greedy, self, draft, self(draft))


DRAFT = [0, *range(10, 30)]


@pytest.mark.parametrize(
    ("said", "runs"),
    [
        ([*DRAFT, 1], 1),
        ([*DRAFT[:5], 99, *DRAFT[6:], 1], 2),
        ([*DRAFT[:5], *DRAFT[8:], 1], 2),
        ([*DRAFT[:5], 98, 99, *DRAFT[5:], 1], 4),
        ([*DRAFT[:5], 1], 1),
    ],
)
def test_a_draft_saves_runs_and_changes_nothing(said, runs):
    model = Scripted(lambda it: said[len(it)] if it == said[: len(it)] != said else 500)

    assert (model.decoded(DRAFT), model.runs) == (said, runs)


def test_no_draft_is_trusted_where_later_tokens_change_the_logits():
    def logits(tokens):  # as a dynamic range does, the whole run decides
        chosen = 1 if len(tokens) == 4 else 10 + len(tokens)
        return nn.functional.one_hot(torch.full([len(tokens)], chosen), 100).float()

    found = drafts.decode(Scripted.greedy, logits, DRAFT, logits(DRAFT), may_draft=False)

    assert found == [0, 11, 12, 13, 1]


def test_a_loop_is_followed_to_the_limit_in_few_runs():
    model = Scripted(lambda it: 40 + len(it) % 3)

    assert model.decoded(DRAFT) == [0, *(40 + n % 3 for n in range(1, 448))]
    assert model.runs < 12


def test_babble_is_cut_off():
    model = Scripted(lambda it: 100 + len(it))

    assert len(model.decoded(DRAFT)) == 2 * len(DRAFT) + 16 + 9


def test_a_model_that_does_not_end_is_reported(whisper, clips):
    ending = copy.deepcopy(whisper.module)
    ending.proj_out.register_forward_hook(
        lambda _, __, it: it + 100 * (torch.arange(PLAIN + 1) == END)
    )

    result = pipeline.evaluate([ending, whisper.module], pipeline.load_data(clips, model=ending))

    endless = sum(naive(whisper.model, it)[-1] != END for it in whisper.data)
    assert [row["endless_transcripts"] for row in result.tables["scores"]] == [0, endless]
    assert "endless_transcripts" in [it.code for it in result.findings]
    assert metrics(result)["transcript_wer"]["value"] > 1


def test_english_is_compared_in_whispers_normal_form(whisper):
    english, german = (
        transcribed(whisper.model, whisper.data, task={"name": "speech", "language": it})[0]
        for it in ("en", "de")
    )

    assert english.normalise("Mr. Colour, twenty one") == "mister color 21"
    assert german.normalise("Mr. Colour, twenty one") == "mr colour twenty one"
    assert compared_words("It\u2019s late", english)[0] == ["it", "is", "late"]


def test_a_label_has_the_same_words_whichever_language_a_model_detects(whisper, tmp_path):
    def detecting(language):
        module, lead = copy.deepcopy(whisper.module), 100 * (torch.arange(PLAIN + 1) == language)
        module.proj_out.register_forward_hook(lambda _, __, it: it + lead)
        module.model.decoder.embed_tokens.weight.data[[ENGLISH, GERMAN]] = 0
        return module

    (write_clips(tmp_path, [0.5]) / "text").write_text("0 twenty one")
    english, german = detecting(ENGLISH), detecting(GERMAN)
    data = pipeline.load_data(tmp_path, model=english, label="text")

    found = metrics(pipeline.evaluate([english, german], data))

    assert found["transcript_wer"]["value"] == 0
    assert found["wer"]["value"] == found["wer"]["reference_value"]


def test_an_encoder_alone_has_only_an_sqnr(whisper, clips):
    encoder = whisper.module.model.encoder
    data = pipeline.load_data(clips, model=encoder)

    result = pipeline.evaluate([encoder, encoder], data)

    assert result.summary["task"] == "none" and list(metrics(result)) == ["sqnr_db"]
    with pytest.raises(InputError, match="only an encoder"):
        pipeline.evaluate([encoder, encoder], data, task="speech")


@pytest.mark.parametrize("folder", ["ctc_folder", "whisper_folder"])
def test_random_input_is_not_transcribed(folder, request):
    module = huggingface(str(request.getfixturevalue(folder)))
    data = pipeline.load_data(random={"samples": 2}, model=module)

    assert pipeline.evaluate([module, module], data).summary["task"] == "none"
