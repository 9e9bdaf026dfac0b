"""Tiny speech models with random weights, saved as transformers saves them, and clips of noise."""

import json
import string

import numpy as np
import soundfile
import torch
import transformers

RATE = 16_000
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
PIECES = [f"Ġ{letter}{letter}" for letter in string.ascii_lowercase]  # each is a word
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, PLAIN = range(len(PIECES), len(PIECES) + 7)


def write_clips(folder, seconds=(0.5, 0.7, 0.6), rate=RATE, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    draws = np.random.default_rng(seed)
    for number, length in enumerate(seconds):
        times = np.arange(int(length * rate)) / rate
        tone = np.sin(2 * np.pi * draws.uniform(100, 3000) * times * (1 + times))
        soundfile.write(
            folder / f"{number}.wav", 0.3 * tone + draws.normal(0, 0.02, len(times)), rate
        )
    return folder


def save_wav2vec2(folder, kind="Wav2Vec2ForCTC", **config):
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    own = model_class.config_class(
        **{"vocab_size": len(LETTERS), "hidden_size": 16, "intermediate_size": 32},
        **{"num_hidden_layers": 1, "num_attention_heads": 2},
        **{"conv_dim": (8, 8), "conv_kernel": (20, 16), "conv_stride": (20, 16)},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        **config,
    )
    model_class(own).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({it: n for n, it in enumerate(LETTERS)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    return folder


def save_whisper(folder):
    """It hears 1 s, and writes 12 tokens at most."""
    torch.manual_seed(0)
    ends = {"eos_token_id": END, "bos_token_id": END, "pad_token_id": END}
    config = transformers.WhisperConfig(
        **{"vocab_size": PLAIN + 1, "num_mel_bins": 8, "d_model": 16, "init_std": 0.5},
        **{"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32},
        **{"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32},
        **{"max_source_positions": 50, "max_target_positions": 16},
        **{"decoder_start_token_id": START, "begin_suppress_tokens": None, **ends},
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **{"decoder_start_token_id": START, "max_length": 16, **ends},
        **{"suppress_tokens": [3, *range(START, PLAIN + 1)], "begin_suppress_tokens": [END, 5]},
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=PLAIN,
        task="transcribe",
    )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    special = [f"<|{name}|>" for name in SPECIAL]
    (folder / "vocab.json").write_text(json.dumps({it: n for n, it in enumerate(PIECES + special)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "normalizer.json").write_text('{"colour": "color"}')
    tokenizer = {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": special}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return folder
