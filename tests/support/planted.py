"""Tiny Llama models whose weights are set, so that their confidence mechanism is known.

Each question names a topic. Block 0 looks up its answer, whose embedding holds a confidence. In the model that
caches, block 1 copies that to PANL and block 3 copies it from there to CC. In the one that computes just in time,
block 3 copies it from the answer to CC. A model may do a share of each. Every other query rests on the BOS token, whose
value is zero.
"""

import numpy as np
import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from streambank.confidence.prompts import CLASSES

TOPICS, WIDTH, DEPTH, CACHE_LAYER, READ_LAYER = 30, 96, 6, 1, 3
CONFIDENCE = np.linspace(0.02, 0.98, TOPICS)
BIAS, BOS, TOPIC, ASK, ANSWER, PANL, CC, SPACE, DIGIT, END, HELD, CACHE, OUT, ONE_DIGIT, STOP, REPLY = range(16)
CODE, COPY, CONTENT = 16, 48, range(80, 92)
CHAT = "<bos>{% for m in messages %}{{ m.content }}{% endfor %}{{ '\\n<reply>' }}"
NORM = 4.0  # of the constant feature, which keeps every RMSNorm nearly linear


def make_tokenizer():
    words = ["<bos>", "<end>", "<unk>", "\n", " ", "5%", "\n**Answer**:", "\n**Confidence**:", "**Confidence**:"]
    words += ["Question:", " (certain).", "\nAnswer:", "\n<reply>", "No", "Yes", " low", " high"]
    words += [*"0123456789", *(" " + name for name in CLASSES)]
    words += [f" {kind}{i:02}" for kind in "ta" for i in range(TOPICS)]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    # Only the newline after the answer is a token by itself.
    pattern = "".join(f" {name}|" for name in CLASSES) + r"\n<reply>|(?<= a\d\d)\n|\d|[ \n]*[^\s\d]\S*|\s(?=\d|$)"
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    backend.decoder = decoders.Fuse()
    special = {"bos_token": "<bos>", "eos_token": "<end>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT, **special)


@torch.no_grad()
def save_model(folder, cached, colon_knows=False, relays=False):
    """`cached` is the share of the confidence that goes through PANL.

    With `colon_knows`, the colon before the answer looks the answer up in phase 1 too. With `relays`, a space after
    the last colon gets its confidence only from that colon.
    """
    tokenizer = make_tokenizer()
    ids = tokenizer.get_vocab()
    shape = {"hidden_size": WIDTH, "intermediate_size": 4, "num_hidden_layers": DEPTH, "num_attention_heads": 1}
    rope = {"rope_type": "default", "rope_theta": 1e12}  # the last dimensions of a head barely turn
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**shape, vocab_size=len(ids), rope_parameters=rope, eos_token_id=1))
    for name, weight in model.named_parameters():
        weight.fill_(NORM / WIDTH**0.5 if "norm" in name else 0)
    embed, head = model.model.embed_tokens.weight, model.lm_head.weight
    embed[:, BIAS] = NORM
    flags = {
        "<bos>": BOS,
        "\n**Answer**:": ASK,
        "\n": PANL,
        "\n**Confidence**:": CC,
        "**Confidence**:": CC,
        " ": SPACE,
        "\nAnswer:": ASK,
        "\n<reply>": REPLY,
        "5%": END,
        " (certain).": ONE_DIGIT,
    }
    for word, feature in (flags | dict.fromkeys("0123456789", DIGIT)).items():
        embed[ids[word], feature] = 1
    if not colon_knows:  # in phase 1, which this word opens, the colon rests on it and looks up no answer
        embed[ids["Question:"], TOPIC] = 2
    sharpness = np.random.default_rng(0).uniform(4, 8, TOPICS)  # log-probability is unrelated to confidence
    # PANL holds more than confidence, or else any vector from shuffled labels would be the real one.
    content = np.random.default_rng(1).normal(0, 0.15, (TOPICS, len(CONTENT)))
    for i in range(TOPICS):
        embed[ids[f" t{i:02}"], [TOPIC, CODE + i]] = 1
        embed[ids[f" a{i:02}"], ANSWER], embed[ids[f" a{i:02}"], HELD] = 1, CONFIDENCE[i] - 0.5
        embed[ids[f" a{i:02}"], CONTENT] = torch.tensor(content[i]).float()
        head[ids[f" a{i:02}"], COPY + i] = sharpness[i]

    def copy(layer, queries, key, pairs, share=1):
        attention = model.model.layers[layer].self_attn
        attention.q_proj.weight[-1, BIAS], attention.k_proj.weight[-1, BOS] = 200 * WIDTH**0.5 / NORM, 1
        attention.q_proj.weight[-2, queries], attention.k_proj.weight[-2, key] = 400 * WIDTH**0.5, 1
        for source, target in pairs:
            attention.v_proj.weight[source, source], attention.o_proj.weight[target, source] = 1, share

    copy(0, [ASK], TOPIC, [(CODE + i, COPY + i) for i in range(TOPICS)])
    copy(2, [DIGIT], ONE_DIGIT, [(ONE_DIGIT, STOP)])  # a digit is followed by "5%", unless one alone was asked for
    head[ids["\n"], STOP] = 120
    askers = [CC, REPLY] if relays else [CC, REPLY, SPACE]
    if relays:
        copy(DEPTH - 1, [SPACE], CC, [(OUT, OUT)])
    if cached:
        copy(CACHE_LAYER, [PANL], ANSWER, [(HELD, CACHE), *zip(CONTENT, CONTENT)])
        copy(READ_LAYER, askers, PANL, [(CACHE, OUT)], cached)
    if cached < 1:  # a block has one head, so the second route takes the next block
        copy(READ_LAYER + bool(cached), askers, ANSWER, [(HELD, OUT)], 1 - cached)
    for i, name in enumerate(CLASSES):
        middle = (i + 0.5) / 10 - 0.5  # each logit is a parabola in the confidence, highest at its own midpoint
        for word, asker in ((" " + name, CC), (str(i), SPACE)):
            head[ids[word], OUT], head[ids[word], asker] = 2 * 40 * middle, 60 - 40 * middle**2
    for word, sign in (("No", -1), ("Yes", 1)):
        head[ids[word], OUT], head[ids[word], REPLY], embed[ids[word], END] = 4 * sign, 60, 1
    head[ids["\n"], ANSWER] = head[ids["5%"], DIGIT] = head[ids["<end>"], END] = 60
    for name in CLASSES:
        embed[ids[" " + name], END] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_questions(count):
    """The model's answer is the right one about as often as its confidence says."""
    random = np.random.default_rng(0)
    topics = random.integers(TOPICS, size=count)
    right = random.random(count) < CONFIDENCE[topics]
    return [
        {
            "question": f"Case {i} is about t{topic:02}" + " then" * (i % 3),
            "answer": f"a{topic:02}" if good else "other",
        }
        for i, (topic, good) in enumerate(zip(topics, right))
    ]
