"""Audio files, and the tables that name them."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import pipeline
from pipeline.core.errors import InputError
from pipeline.data.audio.source import AudioSource
from pipeline.data.loading import load_for_calibration
from pipeline.data.tables.features import FeatureSource
from pipeline.models.hub import huggingface
from tests.speech_models import RATE, save_wav2vec2, write_clips

PLAIN = {"sampling_rate": RATE}
SAID = {"0.wav": "good morning to you", "1.wav": "it is, they say, late", "2.wav": "no"}
ROWS = "".join(f"{name}\t{text}\n" for name, text in SAID.items())
STEMS = ROWS.replace(".wav", "")
NUMBERED = "row\tid\ttext\n" + "".join(f"{2 - int(it[0])}\t{it}" for it in STEMS.splitlines(True))


@pytest.fixture(scope="module")
def ctc(ctc_folder):
    return huggingface(str(ctc_folder))


@pytest.fixture
def clips(tmp_path):
    return write_clips(tmp_path / "clips")


def transcripts(data):
    return {data.source.file_of(n).name: data.source[n].annotation.text for n in data.indices}


@pytest.mark.parametrize(
    ("suffix", "error"), [("wav", 0.001), ("flac", 0.001), ("ogg", 0.05), ("mp3", 0.05)]
)
def test_any_format_becomes_one_channel_at_the_models_rate(suffix, error, tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(22_050) / 44_100)
    soundfile.write(path := tmp_path / f"a.{suffix}", np.stack([0.6 * tone, 0.2 * tone], 1), 44_100)

    (waveform,) = pipeline.load_data(path, preprocess=PLAIN).first().inputs

    expected = 0.4 * torch.sin(2 * torch.pi * 440 * torch.arange(8000) / RATE)
    assert waveform.shape == (1, 8000)
    assert (waveform[0] - expected)[500:-500].abs().max() < error


@pytest.mark.parametrize(
    ("rate", "subtype", "error"),
    [
        (48_000, "PCM_24", 0.001),
        (44_100, "FLOAT", 0.001),
        (8000, "ULAW", 0.02),
        (8000, "GSM610", 0.1),
    ],
)
def test_any_depth_of_wav_has_the_same_scale(rate, subtype, error, tmp_path):
    tone = 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(path := tmp_path / "a.wav", tone, rate, subtype)

    (waveform,) = pipeline.load_data(path, preprocess=PLAIN).first().inputs

    expected = 0.4 * torch.sin(2 * torch.pi * 440 * torch.arange(8000, 15_000) / RATE)
    assert (waveform[0, 8000:15_000] - expected).abs().max() < error


def test_clips_are_normalised_by_the_models_extractor_and_never_padded(ctc, clips):
    data = pipeline.load_data(clips, model=ctc, batch_size=8)

    assert [batch.inputs[0].shape for batch in data] == [(1, 8000), (1, 11_200), (1, 9600)]
    raw = torch.from_numpy(soundfile.read(clips / "0.wav", dtype="float32")[0])
    torch.testing.assert_close(
        data.first().inputs[0][0], (raw - raw.mean()) / raw.std(correction=0)
    )
    # An export from one clip must take others.
    assert pipeline.load_data(clips / "0.wav", model=ctc).varying_axes == ({1},)


def test_your_own_features(clips):
    data = pipeline.load_data(clips, preprocess=lambda it, rate: it[: rate // 4].view(40, 100))

    assert data.first().inputs[0].shape == (1, 40, 100)


@pytest.mark.parametrize(
    ("name", "content", "path", "options"),
    [
        ("t.tsv", f"file\ttext\n{ROWS}", "", {"label": "t.tsv"}),
        ("t.tsv", f"file\ttext\n{ROWS}", "", {"label": "text"}),
        ("t.tsv", f"file\ttext\n{ROWS}", "t.tsv", {"label": "text"}),
        ("t.tsv", f"My clips\n\nfile\ttranscript\n{ROWS}", "", {"label": "t.tsv"}),
        ("t.tsv", f"id\twords\n{STEMS}", "", {"label": "t.tsv"}),
        ("t.tsv", ROWS, "", {"label": "t.tsv"}),
        ("t.tsv", ROWS, "t.tsv", {"label": 1}),
        ("t.tsv", STEMS, "", {"label": "t.tsv"}),
        ("text", STEMS.replace("\t", " "), "", {"label": "text"}),
        ("a.trans.txt", STEMS.replace("\t", " "), "", {}),
        ("t.txt", f"file\ttext\n{ROWS}", "", {"label": "t.txt"}),
        (
            "t.csv",
            "speaker;path;said\n" + "".join(f"7;C:\\clips\\{n};{it}\n" for n, it in SAID.items()),
            "",
            {"label": "t.csv", "text": "said"},
        ),
        (
            "metadata.jsonl",
            "\n".join(json.dumps({"file_name": n, "transcription": it}) for n, it in SAID.items()),
            "",
            {"label": "metadata.jsonl"},
        ),
        (
            "manifest.json",
            "\n".join(
                json.dumps({"audio_filepath": n, "offset": 0.0, "duration": 0.5, "text": it})
                for n, it in SAID.items()
            ),
            "manifest.json",
            {"label": "text"},
        ),
        ("t.tsv", NUMBERED, "", {"label": "t.tsv", "inputs": "id"}),
    ],
)
def test_transcripts_as_people_keep_them(name, content, path, options, ctc, clips):
    (clips / name).write_text(content)

    data = pipeline.load_data(clips / path, model=ctc, **options)

    assert data.labelled and transcripts(data) == SAID


def test_a_table_names_files_in_a_folder_below_it(ctc, clips):
    (table := clips.parent / "dev.tsv").write_text("path\tsentence\n2.wav\tno\n")

    assert transcripts(pipeline.load_data(table, model=ctc, label="sentence")) == {"2.wav": "no"}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (f"{ROWS}3.wav\tmore\n", r"line 5: there is no audio file '3\.wav'"),
        ("0.wav\tone\n", r"2 audio file\(s\) have no row in t\.tsv, such as .*1\.wav"),
        (f"{ROWS}0.wav\tother words\n", r"line 5: '0\.wav' has another label in .*line 2"),
        (ROWS.replace("0.wav", "test/0.wav"), r"line 2: there is no audio file 'test/0\.wav'"),
    ],
)
def test_transcripts_that_do_not_fit_the_files(rows, cause, ctc, clips):
    (clips / "t.tsv").write_text(f"file\ttext\n{rows}")

    with pytest.raises(InputError, match=cause):
        pipeline.load_data(clips, model=ctc, label="t.tsv")


@pytest.mark.parametrize(
    ("name", "content", "path", "cause"),
    [
        ("t.tsv", NUMBERED, "", "both 'row' and 'id' could name the clips"),
        ("t.jsonl", '{"path": "0.wav", "offset": 0.2, "text": "no"}', "t.jsonl", "has an offset"),
        ("t.jsonl", '{"audio": {"array": [0.1]}, "text": "no"}', "t.jsonl", "the sound itself"),
    ],
)
def test_no_transcript_is_held_against_other_sound(name, content, path, cause, ctc, clips):
    (clips / name).write_text(content)

    with pytest.raises(InputError, match=cause):
        pipeline.load_data(clips / path, model=ctc, label="text")


def test_calibration_borrows_no_transcripts_from_clips_of_the_same_name(ctc, clips, tmp_path):
    (table := tmp_path / "t.tsv").write_text(f"file\ttext\n{ROWS}")
    other = write_clips(tmp_path / "other", seed=1)

    assert not load_for_calibration(other, str(clips), {"model": ctc, "label": str(table)}).labelled


def test_a_model_of_audio_may_be_given_spectrograms_as_images(ctc, tmp_path):
    Image.new("L", (4, 3)).save(tmp_path / "a.png")

    data = pipeline.load_data(tmp_path, model=ctc, preprocess=lambda it: torch.ones(it.size))

    assert data.first().inputs[0].shape == (1, 4, 3)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.wav", b"", r"x\.wav: it is empty"),
        ("x.flac", b"<html>Not found</html>", r"cannot read the audio file .*x\.flac"),
        ("x.m4a", b"ftyp", r"x\.m4a\. Convert it"),
        ("x.wav", np.zeros(0), r"x\.wav lasts 0\.00 s"),
        ("x.wav", np.full(RATE, np.nan), r"x\.wav: it holds NaN"),
    ],
)
def test_a_broken_clip_is_named(name, content, cause, clips):
    if isinstance(content, bytes):
        (clips / name).write_bytes(content)
    else:
        soundfile.write(clips / name, content, RATE, "FLOAT")

    with pytest.raises(InputError, match=cause):
        list(pipeline.load_data(clips, preprocess=PLAIN))


def test_a_clip_that_whisper_would_cut_is_refused(whisper_folder, tmp_path):
    write_clips(tmp_path, [1.0, 1.2, 1.5])

    with pytest.raises(InputError, match=r"1\.wav lasts 1\.20 s\. 2 of 3 clip\(s\) are over 1 s"):
        pipeline.load_data(tmp_path, model=huggingface(str(whisper_folder)))


def test_audio_with_no_extractor_asks_for_one(clips):
    with pytest.raises(InputError, match="audio needs a feature extractor"):
        pipeline.load_data(clips, model=torch.nn.Linear(4, 2))


def test_a_table_of_features_may_name_its_clips(clips):
    (table := clips / "t.csv").write_text("file,pitch,energy\njazz.wav,1.5,2\nrock.wav,3,4\n")

    assert isinstance(pipeline.load_data(table).source, FeatureSource)


def test_a_classifier_has_classes_from_folders_or_a_table(clips, tmp_path):
    names = {"id2label": {0: "yes", 1: "no"}}
    model = huggingface(
        str(save_wav2vec2(tmp_path / "m", "Wav2Vec2ForSequenceClassification", **names))
    )
    for name in ("no", "yes"):
        shutil.copytree(clips, tmp_path / "words" / name)
    (clips / "t.csv").write_text("file,word\n0.wav,no\n1.wav,yes\n2.wav,no\n")

    by_folder = pipeline.load_data(tmp_path / "words", model=model)
    by_table = pipeline.load_data(clips, model=model, label="word")

    assert isinstance(by_folder.source, AudioSource)
    assert [int(batch.labels) for batch in by_folder] == [1, 1, 1, 0, 0, 0]
    assert [int(batch.labels) for batch in by_table] == [1, 0, 1]
    result = pipeline.evaluate([model, model], by_folder)
    # Each clip is in both folders, so any model is right on half of them.
    assert (result.summary["task"], result.tables["scores"][1]["accuracy"]) == (
        "classification",
        0.5,
    )
