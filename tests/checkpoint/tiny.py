"""A small random GraniteMoe model, saved by transformers as a real one is."""

import tokenizers
import torch
import transformers


def save(folder, dtype=torch.float32, **save_options):
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_local_experts=6,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    model = transformers.GraniteMoeForCausalLM(config).to(dtype)
    model.save_pretrained(folder, **save_options)

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model
