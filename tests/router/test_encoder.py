import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from shardline_router.errors import Invalid
from shardline_router.prompt.encoder import Encoder
from tests.support import tokenizers
from tests.support.models import SMOLLM2

KINDS = {
    "bytes": tokenizers.byte_level,
    "pieces": tokenizers.sentencepiece,
    "SmolLM2": lambda: Tokenizer.from_pretrained(SMOLLM2),
}
runs = st.tuples(
    st.sampled_from(
        [" the", " quick brown", "a", " ", "\n", "1", "😀", "日本語", "</s>", "=", ". "]
    ),
    st.sampled_from([1, 1, 2, 9, 70, 700]),
)


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return KINDS[request.param]()


@given(st.lists(runs, max_size=30))
def test_windows_give_the_tokens_of_the_whole_text(tokenizer, parts):
    text = "".join(part * count for part, count in parts)
    stretches = list(Encoder(tokenizer, window=1024).stretches(text))
    whole = tokenizer.encode(text, add_special_tokens=False)
    assert [i for stretch in stretches for i in stretch.ids] == whole.ids
    assert [span for stretch in stretches for span in stretch.spans] == whole.offsets


def test_no_step_takes_more_than_a_window_of_ordinary_text(tokenizer):
    stretches = list(Encoder(tokenizer, window=1024).stretches(f"{tokenizers.TEXT}. " * 200))
    assert max(stretch.spans[-1][1] - stretch.spans[0][0] for stretch in stretches) <= 1024


def test_a_run_that_would_have_to_be_encoded_at_once_is_refused():
    encoder = Encoder(Tokenizer(WordLevel({"?": 0}, unk_token="?")))  # any text is one token
    assert [stretch.ids for stretch in encoder.stretches("a" * 60_000)] == [[0]]
    with pytest.raises(Invalid, match="run of over 65536 characters"):
        list(encoder.stretches("a" * 70_000))
