from functools import cache

import numpy as np
import pytest
import reference as ref
import tiny
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import streambank as sb

GPT2, SMOL = tiny.REAL.values()
tokenizer_of = cache(hf.AutoTokenizer.from_pretrained)


def logprob(name, prompt, text):
    words = tokenizer_of(name)
    start, ids = len(words(prompt).input_ids), words(prompt + text).input_ids
    logprobs = torch.tensor(ref.run(name, ids, rows=slice(None))[0]).double().log_softmax(1)
    return float(logprobs[np.arange(start - 1, len(ids) - 1), ids[start:]].sum())


def read(name, prompt, readout, **options):
    return sb.generate(name, [prompt], max_new_tokens=1, readout=readout, dtype="float32", **options).isel(trial=0)


@pytest.mark.parametrize(
    ("prompt", "choices", "scored"),
    [
        ("Is ice cold?", [" Yes", " No"], "first token"),
        ("The fair is in", [" San Francisco", " New York"], "first token"),
        ("The fair is in", [" San Francisco", " San Diego", " Rome"], "whole"),
        ("The fair is in", [" San Francisco"], "whole"),
        ("Answer:", [" (A)", " (B)"], "whole"),
        ("2 + 2 =", [" 4", " four"], "whole"),  # a bare space
        ("Rating: ", ["0", "5"], "first token"),
        ("Rating: ", ["0", "50"], "whole"),
        ("It is", [" -5", " warm"], "whole"),
    ],
)
def test_choices_are_scored_whole_unless_their_first_tokens_suffice(prompt, choices, scored):
    found = read(SMOL, prompt, choices)
    assert found.attrs["scored"] == scored and (scored != "whole" or found.choice_text.values.tolist() == choices)
    expected = np.array([logprob(SMOL, prompt, text) for text in found.choice_text.values])
    shift = 0 if scored == "whole" else found.logits.values[0] - expected[0]
    np.testing.assert_allclose(found.logits - shift, expected, atol=1e-3)
    assert float(found.choice_prob) == pytest.approx(np.exp(expected).sum(), rel=2e-3)


def test_a_choice_does_not_take_the_probability_of_those_that_it_begins():
    prompt, choices = "Rating: 10\nRating: 10\nRating: ", ["1", "10", "100", "15", "2"]
    found = read(SMOL, prompt, choices)
    one, ten, hundred, fifteen, two = np.exp([logprob(SMOL, prompt, text) for text in choices])
    np.testing.assert_allclose(np.exp(found.logits), [one - ten - fifteen, ten - hundred, hundred, fifteen, two], 5e-3)
    assert found.logits.argmax("choice") == 1 and float(found.choice_prob) == pytest.approx(one + two, rel=1e-3)


def test_whole_can_be_asked_for():
    found = read(GPT2, "The fair is in", [" San Francisco", " Rome"], whole=True)
    assert float(found.logits[0]) == pytest.approx(logprob(GPT2, "The fair is in", " San Francisco"), abs=1e-3)


@pytest.mark.parametrize(("prompt", "choice", "remedy"), [("Is it? ", "Yes", "' Yes'"), ("a red", "dish", "' dish'")])
def test_a_choice_that_would_change_the_prompts_last_token_is_refused(prompt, choice, remedy):
    with pytest.raises(sb.StreambankError, match=f"would merge.*{remedy}"):
        read(GPT2, prompt, [choice, "."])


def test_correct_anchors_the_logit_difference(model):
    rows = [{"text": "Say red", "a": "red", "b": "blue", "right": side} for side in ("blue", "a")]
    options = {"model": model, "layers": [1], "readout": {"a": " {a}", "b": " {b}"}}
    for correct, signs in [("a", [1, 1]), ("b", [-1, -1]), ("right", [-1, 1])]:
        result = sb.sweep(rows, sb.Replace(0), correct=correct, **options).squeeze()
        gaps = (result.logits.sel(choice="a") - result.logits.sel(choice="b")) * np.array(signs)
        np.testing.assert_allclose(sb.trial_metrics(result).logit_diff, gaps, atol=1e-5)
    with pytest.raises(sb.StreambankError, match="correct is 'c'"):
        sb.sweep(rows, sb.Replace(0), correct="c", **options)


def test_one_choice_is_read_as_its_log_probability(ds):
    result = sb.sweep(ds.isel(trial=[0, 1]), sb.Restore("answer", noise=1), layers=[1], readout=[" low"])
    np.testing.assert_allclose(sb.trial_metrics(result).logit_diff, np.log(result.choice_prob), atol=1e-4)
    lost, gained = (each - result.corrupt_choice_prob for each in (result.clean_choice_prob, result.choice_prob))
    np.testing.assert_allclose(result.choice_prob_recovery, 100 * gained.mean("trial") / lost.mean(), 1e-3, 0.01)


def test_measures_have_summaries_and_a_probe_reads_as_it_predicts(ds, tmp_path):
    probe = sb.fit_probe(ds, "size", layer=2, position="CC")
    few, measure = (
        ds.isel(trial=slice(6)),
        {"kl": sb.KL(), "late": sb.Activation(along=probe), "loss": sb.Loss("answer[1]")},
    )
    result = sb.sweep(few, sb.Noise(0.5), layers=[0, 3], positions=["PANL"], measure=measure, out=tmp_path / "out")
    np.testing.assert_allclose(result.clean_late, probe.predict(few), atol=1e-3)
    np.testing.assert_allclose(result.late_change, (result.late - result.clean_late).mean("trial"), atol=1e-6)
    before_probe, after_probe = abs(result.late_change.values[:, 0])
    assert after_probe < 1e-5 < 1e-3 < before_probe and result.kl_change[0] > 100 * result.kl_change_floor
    has = ((few.span_stop - few.span_start).sel(span="answer") > 1).values
    assert result.clean_loss.notnull().values.tolist() == has.tolist() and result.kl_change_se[0] > 0
    assert "kl" in sb.plot(result).axes[0].get_ylabel().lower()
    for name in ("logits", "layer", "two words"):
        with pytest.raises(sb.StreambankError, match="measure's name"):
            sb.sweep(few, sb.Noise(1), measure={name: sb.KL()})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_noise_floor_is_what_an_edit_of_no_real_size_does(ds, dtype):
    few, size = ds.isel(trial=slice(80)), torch.finfo(getattr(torch, dtype)).eps / 8
    vector = np.random.default_rng(1).normal(size=32) * size * np.median(abs(few.resid.sel(layer=0).values))
    result = sb.sweep(few, sb.Steer(vector), layers=[0], positions=["PANL", "CC"], readout=tiny.CHOICES, dtype=dtype)
    ratio = result.logit_diff_change_floor / abs(sb.trial_metrics(result).logit_diff_change).mean("trial")
    assert ((ratio > 0.5) & (ratio < 2)).all(), ratio.values


def space_model():
    """A space mark at the start of a text, as in Llama 2; a reply after a space; and a fixed chain of next tokens."""
    merges = [("Y", "e"), ("Ye", "s"), ("N", "o"), ("▁", "Yes"), ("▁", "No")]
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), *(a + b for a, b in merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    words = hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    words.chat_template = "{% for m in messages %}{{ ' ' * (m.role != 'user') + m.content + '>' }}{% endfor %}"
    shape = {"hidden_size": 16, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(words), **shape)).requires_grad_(False)
    for weight in (
        model.lm_head.weight,
        model.model.layers[0].self_attn.o_proj.weight,
        model.model.layers[0].mlp.down_proj.weight,
    ):
        weight.zero_()
    chain = words.convert_tokens_to_ids([":", "▁Yes", "1", ",", "2", "5", "0", "▁No", "!", "</s>"])
    for i, (token, following) in enumerate(zip(chain, chain[1:])):
        model.model.embed_tokens.weight[token], model.lm_head.weight[following, i] = torch.eye(16)[i], 4
    return model, words


@pytest.mark.parametrize(
    ("stop", "text", "steps"),
    [(None, " Yes1,250 No!", 9), (" Yes", "", 1), (",25", " Yes1", 5), (["0 N", "?"], " Yes1,25", 7), ("s1", " Ye", 2)],
)
def test_completions_are_decoded_in_context_and_end_at_their_stop(stop, text, steps):
    model, words = space_model()
    found = sb.generate(model, ["A:"], tokenizer=words, max_new_tokens=12, stop=stop).isel(trial=0)
    assert (found.completion.item(), int((found.generated >= 0).sum()), bool(found.stopped)) == (text, steps, True)


def test_end_tokens_numbers_and_a_replys_space(tmp_path):
    model, words = space_model()
    model.config.eos_token_id = [2, words.convert_tokens_to_ids("▁No")]
    model.save_pretrained(tmp_path), words.save_pretrained(tmp_path), (tmp_path / "generation_config.json").unlink()
    result = sb.sweep(["A: Yes"], sb.Steer(0), model=tmp_path, generate=9)
    assert (result.completion.item(), result.number.item()) == ("1,250", 1250)
    chat = [{"role": "user", "content": "{text}"}]
    for template, texts in [(chat, [" Yes", " No"]), ("{text}>", ["Yes", "No"])]:
        found = sb.generate(tmp_path, ["A"], template=template, max_new_tokens=1, readout=["Yes", "No"])
        assert found.choice_text.values[0].tolist() == texts
