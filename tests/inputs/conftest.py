import pytest
import tiny
import transformers as hf

import streambank as sb


@pytest.fixture(scope="session")
def any_model():
    """A loaded model with room for the ids of each kind of tokenizer."""
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=512, **tiny.SHAPE | {"num_hidden_layers": 1})).eval()


@pytest.fixture
def tokenize(any_model):
    return lambda tokenizer, rows, **options: sb.tokenize(any_model, rows, tokenizer=tokenizer, **options).load()
