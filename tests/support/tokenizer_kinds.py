"""Three kinds of tokenizer, and chat templates with the habits of published ones."""

import transformers as hf
from tiny import WORDS, make_tokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from streambank.inputs.positions import Layout

_END = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
CHATS = {
    "keeps": "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}" + _END,
    "trims": "{% for m in messages %}{{ m.role }}<turn>{{ m.content | trim }}\n<end> {% endfor %}" + _END,
    "skips empty messages": (
        "{% for m in messages if m.content %}<turn>{{ m.role }} {{ m.content }}<end>{% endfor %}" + _END
    ),
    "adds an empty thought": (
        "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' and '</think>' not in m.content %}"
        "<think></think>{% endif %}{{ m.content }}<end>{% endfor %}" + _END
    ),
    "moves the system prompt": (
        "{% for m in messages if m.role != 'system' %}<turn>{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}<end>{% endfor %}" + _END
    ),
}


def _space_marking(strips):
    """SentencePiece-style: a mark for each space and at the start, whole words, and bytes for the rest."""
    merges = list(dict.fromkeys((("▁" + word)[:n], word[n - 1]) for word in WORDS for n in range(1, len(word) + 1)))
    pieces = ["<bos>", "<end>", "<turn>", "▁", *(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127))]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    if strips:  # this form puts a mark after each control token too
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(
        [
            AddedToken("<bos>", normalized=False),
            AddedToken("<end>", lstrip=strips, rstrip=strips, normalized=False),
            AddedToken("<turn>", rstrip=strips, normalized=False),
        ]
    )
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<end>")


KINDS = {
    "byte-level": lambda: make_tokenizer(size=330),
    "sentencepiece": lambda: _space_marking(strips=False),
    "stripping": lambda: _space_marking(strips=True),
}


def tokenizer_of(kind, chat=CHATS["keeps"]):
    tokenizer = KINDS[kind]()
    tokenizer.chat_template = chat
    return tokenizer


def random_text(draw, least=0):
    pieces = [*WORDS[:5], "user", "assistant", " ", " ", "  ", "\n", "é", "日本", "🙂", "{x}", ".", "7"]
    return "".join(draw.choices(pieces, k=draw.randint(least, 5)))


def texts_at(tokenizer, trials, expression):
    """Each trial's text at a position; "" where it lacks it."""
    starts, stops = Layout.of(trials).ranges(expression)
    return [tokenizer.decode(ids[a:b].astype(int).tolist()) for ids, a, b in zip(trials.token_id.values, starts, stops)]
