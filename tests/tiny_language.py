"""Random language models with a few words, saved as the hub would have them."""

import copy

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

from ticircuits.language import learner

VOCABULARY = ["<s>", ":", "\n", ">", "?"] + [
    f" {word}"
    for word in (*learner.NOUNS[:12], *learner.IN_ORDER, "yes", "no", "true", "false", "beats")
]
CONFIGS = {
    "gpt2": GPT2Config(vocab_size=34, n_embd=16, n_layer=2, n_head=4, n_positions=160),
    "llama": LlamaConfig(
        vocab_size=34,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
}


def tiny_tokenizer(more_words=(), adds="$A", bos_token="<s>"):
    """`adds` is what it makes of a text, such as "<s> $A"."""
    pieces = {piece: n for n, piece in enumerate([*VOCABULARY, "##s", *more_words])}
    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+|[^\w]"), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=bos_token, eos_token="<s>")


def save_language_model(kind, path, more_words=()):
    config = copy.deepcopy(CONFIGS[kind])
    config.vocab_size += len(more_words)
    tiny_tokenizer(more_words, adds="<s> $A" if kind == "llama" else "$A").save_pretrained(path)
    config.initializer_range, config.bos_token_id, config.eos_token_id = 0.5, 0, 0
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path
