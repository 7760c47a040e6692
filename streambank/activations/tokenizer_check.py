"""Keeping one store to one tokenizer: the same ids from another would stand for other text."""

import numpy as np

from streambank.errors import StreambankError
from streambank.inputs.labels import trial_labels
from streambank.inputs.prompts import Prompting
from streambank.inputs.tokenizer import Tokenizer
from streambank.store.datasets import dataset_of
from streambank.store.plan import digest
from streambank.store.store import Store
from streambank.workers.model.spec import ModelSpec

# Tells apart tokenizers that share a vocabulary but normalise or split text in other ways.
_SAMPLE = "The  CAFÉ's ﬁrst 12345.6 rows,\n\n\tare (naïve) 東京 e\u0301! "
SAMPLED_PIECES = 4096  # of its own vocabulary, whose text it must split alike: hashing all its merges takes 0.4 s
SAMPLED_TRIALS = 64  # enough to meet most kinds of text, and quick to tokenise


def tokenizer_id(words: Tokenizer) -> str:
    """A hash of what a tokenizer does. Its file would not do, since each release of its library writes it anew."""
    size = words.backend.get_vocab_size()
    text = _SAMPLE + words.backend.decode(list(range(0, size, 1 + size // SAMPLED_PIECES)))
    return digest([words.vocabulary, words.backend.encode(text, add_special_tokens=False).ids])


def require_same_tokenizer(store: Store, prompting: Prompting, words: Tokenizer, spec: ModelSpec) -> None:
    attrs = store.plan.attrs
    if "tokenizer_id" in attrs:
        same = attrs["tokenizer_id"] == tokenizer_id(words)
    else:
        same = _gives_stored_tokens(store, prompting, words, spec)
    if not same:
        raise StreambankError(
            f"{store.url} was made with a different tokenizer ({attrs['tokenizer']}). Pass that one as tokenizer=, "
            "or choose another `out`."
        )


def _gives_stored_tokens(store: Store, prompting: Prompting, words: Tokenizer, spec: ModelSpec) -> bool:
    """For a store that records only a name: whether some of its own rows still get their tokens."""
    stored = dataset_of(store, partial=True)
    sample = stored.isel(trial=np.unique(np.linspace(0, stored.sizes["trial"] - 1, SAMPLED_TRIALS).astype(int)))
    columns = {name: values.tolist() for name, values in trial_labels(sample).items()}
    rows = [dict(zip(columns, values)) for values in zip(*columns.values())]
    try:
        agree = prompting.build(prompting.read(rows), words, spec).ids == sample.prompt_id.values
    except StreambankError:  # the labels do not hold all that the prompts were made from
        agree = np.zeros(1, bool)
    if agree.any():
        return bool(agree.all())
    return bool(store.plan.attrs["tokenizer"]) and store.plan.attrs["tokenizer"] == words.source.name_or_path
