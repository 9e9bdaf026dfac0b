"""Tiny causal language models of transformers, with random weights."""

import torch
import transformers

VOCABULARY = 96


def llama(seed=0, **changes):
    options = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "tie_word_embeddings": True,
    }
    return _built(transformers.LlamaForCausalLM, seed, options | changes)


def gpt2(seed=0, **changes):
    options = {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4}
    options |= {"n_positions": 128, "bos_token_id": 1, "eos_token_id": 2}
    return _built(transformers.GPT2LMHeadModel, seed, options | changes)


def tokens(samples=8, length=24, seed=0):
    draw = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (samples, length), generator=draw)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _built(kind, seed, options):
    """The weights are large enough for attention and the logits to matter."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return kind(kind.config_class(initializer_range=0.1, use_cache=False, **options)).eval()
