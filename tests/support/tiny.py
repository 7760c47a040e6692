"""Tiny random models in each architecture's real layout, with a small trained tokenizer."""

import random

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATE = "Question: {question}\nAnswer: {answer}{PANL=\n}Say how sure you are{FCC=:} low or high\nConfidence{CC=:}"
POSITIONS = ["tokens[0]", "answer[-1]", "PANL", "PANL+1", "CC"]
CHOICES = [" low", " high", " red"]
WORDS = [
    "red",
    "green",
    "blue",
    "river",
    "stone",
    "cloud",
    "horse",
    "paper",
    "seven",
    "north",
    "glass",
    "music",
    "tiger",
    "lemon",
]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
SLIDING = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Past this length, Phi-3 changes its rotary table and Llama 4 scales its queries. A test's prompts lie on both sides.
SWITCH = 40
LONGROPE = {
    "original_max_position_embeddings": SWITCH,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 6.0, 8.0]},
}
LLAMA4 = {
    "head_dim": 8,
    "intermediate_size_mlp": 48,
    "floor_scale": SWITCH,
    "attn_scale": 1.0,
    "attention_chunk_size": 16,
}
GEMMA4 = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
DELTA = {  # Qwen 3.5's gated delta rule
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def mistral3(**text):
    vision = hf.PixtralVisionConfig(**VISION, patch_size=14)
    return hf.Mistral3Config(text_config=hf.MistralConfig(**text), vision_config=vision, tie_word_embeddings=False)


def auto_class(config):
    return hf.AutoModelForImageTextToText if isinstance(config, hf.Mistral3Config) else hf.AutoModelForCausalLM


def gemma3_multimodal(**text):
    config = hf.Gemma3TextConfig(**text).to_dict()
    return hf.Gemma3Config(text_config=config, vision_config=VISION | {"patch_size": 14}, mm_tokens_per_image=4)


CONFIGS = {
    "llama": (hf.LlamaConfig, SHAPE),
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 512, "initializer_range": 0.15}),
    "gemma3": (hf.Gemma3TextConfig, SHAPE | SLIDING),
    "gemma3-multimodal": (gemma3_multimodal, SHAPE | SLIDING),
    "gemma2": (hf.Gemma2Config, SHAPE | SLIDING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "qwen2": (hf.Qwen2Config, SHAPE),
    "qwen3": (hf.Qwen3Config, SHAPE | {"head_dim": 8}),
    "mistral": (hf.MistralConfig, SHAPE | {"sliding_window": 6}),
    "gpt-neox": (hf.GPTNeoXConfig, {k: v for k, v in SHAPE.items() if k != "num_key_value_heads"}),
    "mixtral": (hf.MixtralConfig, SHAPE | EXPERTS),
    "gpt-oss": (hf.GptOssConfig, SHAPE | SLIDING | EXPERTS),  # attention sinks
    "longrope": (hf.Phi3Config, SHAPE | LONGROPE),
    "llama4": (hf.Llama4TextConfig, SHAPE | EXPERTS | LLAMA4),
    "mistral3": (mistral3, SHAPE | {"head_dim": 8}),
    "gemma4": (hf.Gemma4TextConfig, SHAPE | SLIDING | GEMMA4),
    # The fast path can't serve these.
    "gemma4-shared": (hf.Gemma4TextConfig, SHAPE | SLIDING | GEMMA4 | {"num_kv_shared_layers": 2}),
    "bloom": (hf.BloomConfig, {"hidden_size": 32, "n_layer": 4, "n_head": 4, "initializer_range": 0.15}),
    "mamba": (hf.MambaConfig, {"hidden_size": 32, "num_hidden_layers": 4, "state_size": 4}),
}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4}
HYBRIDS = {  # only some of their blocks have attention
    "qwen3.5": (hf.Qwen3_5TextConfig, SHAPE | DELTA),
    "jamba": (hf.JambaConfig, SHAPE | JAMBA),
    "lfm2": (hf.Lfm2Config, SHAPE | {"layer_types": ["conv", "full_attention"] * 2}),
}
REAL = {"real-gpt2": "openai-community/gpt2", "real-smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
NO_KNOCKOUT = ["bloom", "mamba", *HYBRIDS]
PLAIN = ["gemma4-shared", *NO_KNOCKOUT]


def make_rows(count, seed=0):
    draw = random.Random(seed)
    rows = []
    for i in range(count):
        question = " ".join(draw.choices(WORDS, k=draw.randint(2, 12)))
        answer = " ".join(draw.choices(WORDS, k=draw.randint(1, 3)))
        rows.append({"question": f"{question} {i}?", "answer": answer, "label": i % 2, "size": len(question) / 10})
    return rows


def make_tokenizer(texts=None, size=400):
    texts = texts or [TEMPLATE + " low high user assistant " + " ".join(WORDS)] * 10
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["<bos>", "<end>", "<turn>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    tokens = {"bos_token": "<bos>", "eos_token": "<end>", "pad_token": "<end>", "unk_token": "<end>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT, **tokens)


def save_model(folder, name, seed=0, tokenizer=None, **changes):
    tokenizer = tokenizer or make_tokenizer()
    make, options = (CONFIGS | HYBRIDS)[name]
    ids = {"vocab_size": len(tokenizer) + 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    torch.manual_seed(seed)
    config = make(**options | ids | changes)
    model = auto_class(config).from_config(config)
    for key, weight in model.named_parameters():
        if "norm" in key or key.endswith("sinks"):  # they start as constants, which would hide a fault
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
