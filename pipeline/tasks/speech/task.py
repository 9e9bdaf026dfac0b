"""The task `speech`, for models with a CTC head and for encoder-decoders."""

from __future__ import annotations

import math
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.audio.features import SOUND_INPUTS
from pipeline.data.audio.greedy import DECODER_INPUT, Greedy, greedy_of
from pipeline.data.audio.source import AudioSource, Spoken
from pipeline.data.batch import Batch
from pipeline.data.model_facts import ModelFacts
from pipeline.data.text.tokenizing import hub_tokenizer
from pipeline.models.base import Model
from pipeline.models.layer_graph import LayerGraph
from pipeline.tasks.base import Answer, Metric, Scorer, Task
from pipeline.tasks.evidence import Evidence, Outputs, UnclearError
from pipeline.tasks.speech import drafts
from pipeline.tasks.speech.words import Transcript, WordErrors, plain, word_errors

_RIVALS = 4  # in ranking layers, the best token's lead over this many others counts separately

_rate = partial(
    Metric, sums=word_errors, higher_is_better=False, is_share=True, bounds=(0.0, math.inf)
)


class Speech(Task):
    name = "speech"
    metrics = (_rate("wer"), _rate("transcript_wer", needs_labels=False))
    agreement = "transcript_wer"
    loss_name = "ctc"
    viewer = "pipeline.tasks.viewers.transcripts.Transcripts"

    def __init__(self, language: str | None = None) -> None:
        self._language = language
        self._greedy: Greedy | None = None
        self._causal: weakref.WeakKeyDictionary[Model, bool] = weakref.WeakKeyDictionary()

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        source, names, config = evidence.data.source, evidence.batch.names, _facts(evidence).config
        if not (isinstance(source, AudioSource) or set(names or ()) & set(SOUND_INPUTS)):
            return None
        has_transcripts = _transcripts(evidence.batch) is not None
        heads = getattr(config, "architectures", None) or ()
        is_recogniser = any(it.endswith(("ForCTC", "ForConditionalGeneration")) for it in heads)
        is_recogniser |= DECODER_INPUT in (names or ())
        if not has_transcripts and not (is_recogniser and evidence.output.ndim == 3):
            return None
        if source.is_random:
            raise UnclearError("random input holds no speech to transcribe")
        try:
            _check_layout(evidence)
            _tokenizer(_facts(evidence))
        except InputError as error:
            raise UnclearError(f"task=speech does not fit: {str(error).rstrip('.')}") from error
        return "the model takes audio, and gives scores for its tokens"

    def set_up(self, evidence: Evidence) -> None:
        _check_layout(evidence)
        plugins.require_module("jiwer.process_words")
        facts = _facts(evidence)
        self._tokenizer = _tokenizer(facts)
        blank = getattr(facts.config, "pad_token_id", None)
        self._blank: int = self._tokenizer.pad_token_id if blank is None else blank
        self.unused = [path for path in evidence.outputs if path != evidence.path]
        notes = ["transcripts come from greedy decoding, with no language model"]
        if DECODER_INPUT in (evidence.batch.names or ()):
            greedy = greedy_of(facts)
            self._greedy = greedy.speaking(self._language) if self._language else greedy
            self.reruns_model = True
            # Training on labels that are spelt in another style would teach the model that style.
            self.has_loss = False
            if None in self._greedy.prompt:
                notes.append("each model detects a clip's language, unless task.language gives it")
            if greedy.ignored:
                notes.append(f"the generation config's {', '.join(greedy.ignored)} is not applied")
        elif self._language:
            raise InputError("`language` has no effect on a model with a CTC head. Leave it out.")
        how = "lower case, without punctuation"
        if self._has_english_rules:
            how = f"Whisper's normal form for English, and other languages in {how}"
        self.notes = [*notes, f"labels and transcripts are compared in {how}"]

    def predict(self, answer: Answer) -> list[Transcript]:
        if self._greedy is None:
            return [self._collapsed(logits) for logits in answer.output]
        return [self._decoded(self._greedy, answer, row) for row in range(len(answer.batch))]

    def metric_inputs(self, answer: Answer) -> tuple[Any, Any]:
        return answer.predictions, self.targets(answer.batch)

    def targets(self, batch: Batch) -> list[str] | None:
        return _transcripts(batch)

    def scorer(self) -> Scorer:
        return WordErrors(self)

    def batch_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits, texts = outputs[self.paths[0]], _transcripts(batch)
        if texts is None or self._greedy is not None:
            return super().batch_loss(outputs, batch)
        spelt = list(map(self._spelt, texts))
        # Some models put a space after the last word too. That should not count as an error.
        space = getattr(self._tokenizer, "word_delimiter_token_id", None)
        for tokens, own in zip(spelt, logits, strict=True):
            tokens += [it for it in self._ctc_tokens(own)[-1:] if it == space and tokens]
        lengths = torch.tensor(list(map(len, spelt)))
        losses = functional.ctc_loss(
            logits.float().log_softmax(-1).transpose(0, 1),
            torch.tensor([token for it in spelt for token in it], dtype=torch.long),
            torch.full_like(lengths, logits.shape[1]),
            lengths,
            self._blank,
            reduction="none",
            zero_infinity=True,
        )
        return (losses * (lengths > 0)).sum() / lengths.sum().clamp_min(1)

    def channel_axis(self, graph: LayerGraph, path: str) -> int | None:
        return None  # logits compete with each other, so they share one scale

    def ranked_outputs(
        self, outputs: Outputs, expected: Outputs, batch: Batch
    ) -> dict[str, Tensor]:
        """The lead of the reference's best token over its next few, and over all the rest together.

        Decoding depends on those leads. Most of the logits' energy is in tokens that never win.
        """
        logits = outputs[path := self.paths[0]]
        best = expected[path].topk(min(_RIVALS + 1, logits.shape[-1] - 1)).indices
        top, rest = logits.gather(-1, best), logits.scatter(-1, best, -math.inf).logsumexp(-1, True)
        return {**outputs, path: top[..., :1] - torch.cat([top[..., 1:], rest], -1)}

    @property
    def _has_english_rules(self) -> bool:
        return getattr(self._tokenizer, "english_spelling_normalizer", None) is not None

    def _ctc_tokens(self, logits: Tensor) -> list[int]:
        return [it for it in logits.argmax(-1).unique_consecutive().tolist() if it != self._blank]

    def _collapsed(self, logits: Tensor) -> Transcript:
        # The tokenizer must not merge repeats, since the blanks between them are gone already.
        tokens = self._ctc_tokens(logits)
        text = self._tokenizer.decode(tokens, group_tokens=False, skip_special_tokens=True)
        return Transcript(text.strip())

    def _decoded(self, greedy: Greedy, answer: Answer, row: int) -> Transcript:
        model, batch, path = answer.model, answer.batch, self.paths[0]
        inputs = [it[row : row + 1] for it in batch.inputs]
        place = (batch.names or ()).index(DECODER_INPUT)

        def logits(tokens: list[int]) -> Tensor:
            given = (*inputs[:place], torch.tensor([tokens]), *inputs[place + 1 :])
            outputs = model.run(replace(batch, inputs=given, labels=None, annotations=()))
            return (outputs[path] if path in outputs else next(iter(outputs.values())))[0]

        draft = inputs[place][0].tolist()
        if model not in self._causal:  # a dynamic range can depend on later tokens of any clip
            quantizers = () if model.provenance.precision == "float" else model.quantizers(batch)
            is_dynamic = any(it.dynamic for it in quantizers)
            self._causal[model] = not is_dynamic and drafts.is_causal(logits, draft)
        tokens = drafts.decode(greedy, logits, draft, answer.output[row], self._causal[model])
        written = tokens[len(greedy.prompt) :]
        text = self._tokenizer.decode(
            written, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        transcript = Transcript(text.strip())
        transcript.has_ended = greedy.has_ended(tokens)
        if self._has_english_rules and greedy.languages.get(tokens[1], "en") == "en":
            transcript.normalise = self._tokenizer.normalize
        return transcript

    def _spelt(self, text: str) -> list[int]:
        """The text's tokens, in the vocabulary's letter case and without unknown characters."""
        unknown = self._tokenizer.unk_token_id

        def encoded(piece: str) -> list[int]:
            return list(self._tokenizer(piece, add_special_tokens=False)["input_ids"])

        text = min(
            text, plain(text), plain(text).upper(), key=lambda it: encoded(it).count(unknown)
        )
        known = "".join(it for it in text if unknown not in encoded(it))
        return encoded(" ".join(known.split()))


def _facts(evidence: Evidence) -> ModelFacts:
    """The model facts that the audio was prepared with, since `preprocess` may name a tokenizer."""
    reading = evidence.data.source.reading
    return reading.facts if reading and reading.facts.config is not None else evidence.facts


def _transcripts(batch: Batch) -> list[str] | None:
    return [it.text for it in batch.annotations if isinstance(it, Spoken)] or None


def _tokenizer(facts: ModelFacts) -> Any:
    if facts.hub_name is None:
        raise InputError(
            "the model names no tokenizer to turn its output into text. Set data.preprocess to "
            "the name or folder of the Hugging Face model"
        )
    return hub_tokenizer(facts)


def _check_layout(evidence: Evidence) -> None:
    config, output = _facts(evidence).config, evidence.output
    has_decoder = DECODER_INPUT in (evidence.batch.names or ())
    if getattr(config, "is_encoder_decoder", False) and not has_decoder:
        raise InputError(
            f"the model takes no {DECODER_INPUT}, so it is only an encoder, and writes no "
            "transcript. For a word error rate, export encoder and decoder as one file"
        )
    size = getattr(getattr(config, "decoder", config), "vocab_size", None)
    is_features = evidence.path in evidence.features
    if output.ndim != 3 or is_features or size not in (None, output.shape[-1]):
        raise InputError(
            f"the output has shape {list(output.shape[1:])} for each clip, but speech recognition "
            f"needs a score for each of {size or 'its'} tokens at each step"
        )
    for spec in getattr(evidence.model, "inputs", ()):
        if spec.name == DECODER_INPUT and spec.shape and spec.shape[-1]:
            raise InputError(
                f"the decoder takes exactly {spec.shape[-1]} token(s), so it cannot decode. "
                "Export it with a dynamic length"
            )
