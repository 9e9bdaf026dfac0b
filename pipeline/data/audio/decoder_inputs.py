"""Makes the decoder's input for a clip, which is the model's own greedy transcript.

Calibration and the comparison of layers then see every step of a real decoding in one run. Labels
would not work, since they are rarely spelt and punctuated as the model writes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.data.audio.greedy import DECODER_INPUT, Logits, generator_in, greedy_of
from pipeline.data.batch import Batch
from pipeline.data.model_facts import ModelFacts

_OF_A_SPLIT_EXPORT = ("encoder_hidden_states", "past_key_values", "use_cache_branch")


def has_decoder(facts: ModelFacts) -> bool:
    names = facts.input_names or ()
    if part := next((it.name for it in facts.specs if it.name.startswith(_OF_A_SPLIT_EXPORT)), ""):
        raise InputError(
            f"the model takes '{part}', so it is the decoder of a split export, or has a key-value "
            "cache. Audio can go to the encoder's file, which gives its SQNR. For a word error "
            f"rate, export the whole model as one file, from the features and {DECODER_INPUT} to "
            "the logits, as +experiment=ptq_vs_float does."
        )
    if not getattr(facts.config, "is_encoder_decoder", False):
        return False
    if facts.specs:
        return any(not it.dtype.is_floating_point and "mask" not in it.name for it in facts.specs)
    return not names or DECODER_INPUT in names or facts.decoder_start is not None


class DecoderInputs:
    def __init__(self, facts: ModelFacts) -> None:
        self._facts, self._greedy, self._module = facts, greedy_of(facts), generator_in(facts)
        tokens = (it.shape for it in facts.specs if it.shape and it.name.endswith("input_ids"))
        self.fixed_length = next((shape[-1] for shape in tokens), None)
        self.can_decode = self._module is not None or bool(facts.specs and not self.fixed_length)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        greedy, batch = self._greedy, {name: it.unsqueeze(0) for name, it in inputs.items()}
        if not self.can_decode:
            prompt = [next(iter(greedy.languages)) if it is None else it for it in greedy.prompt]
            length = self.fixed_length or len(prompt)
            return torch.tensor([*prompt, *[prompt[-1]] * length][:length])
        if self._module is None:
            return torch.tensor(greedy.decode(lambda it: self._of_export(batch, it))[:-1])
        with _cached_steps(self._module, batch) as logits:
            return torch.tensor(greedy.decode(logits)[:-1])

    def _of_export(self, inputs: Mapping[str, Tensor], tokens: list[int]) -> Tensor:
        batch = Batch((*inputs.values(), torch.tensor([tokens])), (*inputs, DECODER_INPUT))
        logits = next(iter(self._facts.model.run(batch).values()))[0]
        if logits.ndim != 2 or logits.shape[1] <= max(self._greedy.ends, default=0):
            raise InputError(
                f"the model's first output has shape {list(logits.shape)}, which is not the logits "
                "of its tokens. Export it with its language model head."
            )
        return logits


@contextmanager
def _cached_steps(module: Any, inputs: Mapping[str, Tensor]) -> Iterator[Logits]:
    """Yields a function that runs only the tokens added since its last call, and gives their
    logits.
    """
    given: dict[str, Any] = {
        name: it.to(module.device, module.dtype if it.is_floating_point() else it.dtype)
        for name, it in inputs.items()
    }
    seen = 0

    def logits(tokens: list[int]) -> Tensor:
        nonlocal seen
        new = torch.tensor([tokens[seen:]], device=module.device)
        found = module(**given, decoder_input_ids=new, use_cache=True, return_dict=True)
        cache = "cache" if "cache" in found else "past_key_values"  # transformers renamed it
        given[cache] = found[cache]
        seen = len(tokens)
        return found.logits[0].float().cpu()

    def keep(_: nn.Module, __: Any, encoded: Any) -> None:
        given["encoder_outputs"] = encoded

    modes: dict[nn.Module, bool] = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad(), module.get_encoder().register_forward_hook(keep):
            module.eval()
            yield logits
    finally:
        for part, was_training in modes.items():
            part.training = was_training
