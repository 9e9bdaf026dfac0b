"""A tokenizer for the tiny language models, with one token for each character."""

import string

import tokenizers
import transformers

START, END = 1, 2
_TOKENS = ["<unk>", "<s>", "</s>", "\n", " ", *string.printable[:91]]
TEMPLATE = (
    "{% for it in messages %}{{ it.role[0] }}:{{ it.content }}</s>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def ids(text):
    return [_TOKENS.index(it) for it in text]


def text_of(tokens):
    return "".join(_TOKENS[it] for it in tokens)


def tokenizer(adds_start=False, template=None):
    vocabulary = {it: at for at, it in enumerate(_TOKENS)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    if adds_start:
        processing = tokenizers.processors.TemplateProcessing
        core.post_processor = processing("<s> $A", special_tokens=[("<s>", START)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
