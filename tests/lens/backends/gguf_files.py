"""Tiny models of transformers, written as llama.cpp's converter writes them, or with a fault."""

import json
import os
import re
from functools import cache

import gguf
import numpy as np
import tokenizers
import torch
import transformers

WORDS = ["the", "a", "river", "stone", "bird", "window", "seven", "walks", "sings", "under", "near"]
WORDS += ["quietly", "blue", "old", "42", "1987", "20250", "Oslo", "Mira", "café"]
SPECIAL = ["<pad>", "<s>", "</s>", "<system>", "<user>", "<assistant>", "<|im_end|>", "<|eot_id|>"]
START, END, ALSO_AN_END = 1, 6, 7
"""llama.cpp stops at `<|eot_id|>` and `</s>` because of their text."""
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<system>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LLAMA_3_2_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # not 8,192, so that it bears on short texts
}
_ARCHITECTURES = {
    "bert": gguf.MODEL_ARCH.BERT,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mamba": gguf.MODEL_ARCH.MAMBA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
}
_FAULTS = {"pre", "add_bos", "template", "eos", "rope_base", "rope_scaling"}


def texts(count=12, shortest=6, longest=14, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(shortest, longest))) for _ in range(count)]


def chats(count=12):
    return [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in zip(texts(count, seed=1), texts(count, seed=2), strict=True)
    ]


@cache
def tiny_tokenizer():
    """Byte-level BPE, which splits as GPT-2 does, and puts a start token first."""
    core, level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    core.pre_tokenizer, core.decoder = (
        level(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=352,
        special_tokens=SPECIAL,
        initial_alphabet=level.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*texts(200), *["a    b\n\n\nc"] * 100], trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    )


def tiny_model(kind="LlamaForCausalLM", **changes):
    """Its heads are wide enough for a quantised cache."""
    settings = {
        **{"vocab_size": 352, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2},
        **{"num_key_value_heads": 2, "intermediate_size": 96, "max_position_embeddings": 2048},
        **{"pad_token_id": 0, "bos_token_id": START, "eos_token_id": END},
        "initializer_range": 0.15,
    }
    torch.manual_seed(0)
    make = getattr(transformers, kind)
    return make(make.config_class(**settings | changes)).eval()


def write_gguf(path, model, tokenizer=None, *, half=False, pooling=None, parts=1, **faults):
    """In float32, or with `half` in float16. It gives the path, or that of the first of its parts.

    The faults are `pre="llama-bpe"`, `add_bos=False`, `template=` another or None, `eos=5`,
    `rope_base=500.0`, and `rope_scaling=` None or such as `{"rope_type": "linear", "factor": 4}`.
    """
    assert faults.keys() <= _FAULTS
    architecture = _ARCHITECTURES[model.config.model_type]
    weights = dict(_weights(model, architecture, half))
    most = len(weights) // parts + 1 if parts > 1 else 0
    file = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], split_max_tensors=most)
    file.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if half else gguf.LlamaFileType.ALL_F32)
    _add_settings(file, model.config)
    _add_rope(file, model, faults)
    _add_tokenizer(file, tokenizer or tiny_tokenizer(), model.config.vocab_size, faults)
    if pooling:
        file.add_pooling_type(gguf.PoolingType[pooling])
    for name, weight in weights.items():
        file.add_tensor(name, weight)
    first = file.format_shard_names(path)[0]
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return first


def quantised(path, kind):
    """A file beside it, of a kind such as `Q8_0`."""
    import llama_cpp

    from twinlens.lens.backends.llama.library import calling

    options, to = llama_cpp.llama_model_quantize_default_params(), path.with_stem(kind.lower())
    options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    with calling() as errors:
        failed = llama_cpp.llama_model_quantize(os.fsencode(path), os.fsencode(to), options)
    assert not failed, errors
    return to


def _add_settings(file, config):
    kind = config.model_type
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(0 if kind == "mamba" else config.num_attention_heads)
    if kind == "mamba":
        file.add_ssm_conv_kernel(config.conv_kernel)
        file.add_ssm_inner_size(config.intermediate_size)
        file.add_ssm_state_size(config.state_size)
        file.add_ssm_time_step_rank(config.time_step_rank)
        file.add_layer_norm_rms_eps(config.layer_norm_epsilon)
        return
    if kind == "gpt2":
        file.add_feed_forward_length(4 * config.hidden_size)
        file.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    file.add_feed_forward_length(config.intermediate_size)
    if kind == "bert":
        file.add_layer_norm_eps(config.layer_norm_eps)
        file.add_causal_attention(False)
        file.add_token_type_count(config.type_vocab_size)
        return
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    if kind == "gemma2":
        file.add_attn_logit_softcapping(config.attn_logit_softcapping)
        file.add_final_logit_softcapping(config.final_logit_softcapping)
        file.add_sliding_window(config.sliding_window)
    if kind == "granite":
        file.add_attention_scale(config.attention_multiplier)
        file.add_embedding_scale(config.embedding_multiplier)
        file.add_residual_scale(config.residual_multiplier)
        file.add_logit_scale(config.logits_scaling)


def _add_rope(file, model, faults):
    if not (own := getattr(model.config, "rope_parameters", None)):
        return
    file.add_rope_freq_base(faults.get("rope_base", own["rope_theta"]))
    scaling = faults.get("rope_scaling", own) or {"rope_type": "default"}
    if scaling["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        plain = own["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        file.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))
    elif scaling["rope_type"] != "default":
        file.add_string(f"{file.arch}.rope.scaling.type", scaling["rope_type"])
        file.add_rope_scaling_factor(scaling["factor"])
        if length := scaling.get("original_max_position_embeddings"):
            file.add_rope_scaling_orig_ctx_len(length)


def _add_tokenizer(file, tokenizer, rows, faults):
    core, kinds = json.loads(tokenizer.backend_tokenizer.to_str())["model"], gguf.TokenType
    names = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.added_tokens_decoder
    types = [kinds.CONTROL if n in added else kinds.NORMAL for n in range(len(names))]
    if core["type"] == "WordPiece":  # llama.cpp marks the start of a word, and not its rest
        marked = [name[2:] if name.startswith("##") else f"▁{name}" for name in names]
        names = [names[n] if n in added else name for n, name in enumerate(marked)]
        file.add_tokenizer_model("bert")
        file.add_bos_token_id(tokenizer.cls_token_id)
        file.add_sep_token_id(tokenizer.sep_token_id)
        file.add_unk_token_id(tokenizer.unk_token_id)
    else:
        file.add_tokenizer_model("gpt2")
        file.add_tokenizer_pre(faults.get("pre", "gpt-2"))
        file.add_token_merges([" ".join(pair) for pair in core["merges"]])
        file.add_bos_token_id(tokenizer.bos_token_id)
        file.add_eos_token_id(faults.get("eos", tokenizer.eos_token_id))
        file.add_add_bos_token(faults.get("add_bos", bool(tokenizer("")["input_ids"])))
    file.add_token_list([*names, *(f"[PAD{n}]" for n in range(len(names), rows))])
    file.add_token_types([*types, *[kinds.UNUSED] * (rows - len(names))])
    if template := faults.get("template", tokenizer.chat_template):
        file.add_chat_template(template)


def _weights(model, architecture, half):
    config, kind = model.config, model.config.model_type
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        x = weight.detach().numpy()
        if name.startswith("pooler"):
            continue
        if kind in ("llama", "granite") and ("q_proj" in name or "k_proj" in name):
            # For these, llama.cpp rotates neighbouring features, and not the halves of a head.
            pairs = config.hidden_size // config.num_attention_heads // 2
            x = x.reshape(-1, 2, pairs, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        if kind == "gpt2" and ".c_" in name:
            x = x.T
        if kind == "gemma2" and name.endswith("norm.weight"):
            x = x + 1
        if kind == "mamba":
            x = -np.exp(x) if name.endswith("A_log") else x.squeeze()
        own = names.get_name(name, (".weight", ".bias"))
        halved = half and x.ndim == 2 and not re.search("position_embd|token_types|ssm_", own)
        yield own, np.ascontiguousarray(x, np.float16 if halved else np.float32)
