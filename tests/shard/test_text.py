import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline_proto.stops import StopMatcher
from shardline_shard.sampling.detokenizer import MAX_WAITING_IDS, Detokenizer, Vocabulary
from tests.support import tokenizers

BYTE_LEVEL = Vocabulary(tokenizers.byte_level(), [])
SENTENCEPIECE = Vocabulary(tokenizers.sentencepiece(), [])
both = pytest.mark.parametrize("vocabulary", [BYTE_LEVEL, SENTENCEPIECE], ids=["bytes", "pieces"])
texts = st.lists(
    st.sampled_from([" the", " fox", " ", "  ", "\n", "é", "😀", "日本", "\ufffd", "</s>"])
)


def stream(vocabulary, prompt_ids, token_ids):
    text = Detokenizer(vocabulary, prompt_ids)
    return [*map(text.push, token_ids), text.flush()]


@both
@given(before=texts, after=texts)
def test_prompt_plus_completion_is_the_decode_of_all_ids(vocabulary, before, after):
    tokenizer = vocabulary.tokenizer
    prompt_ids = tokenizer.encode("".join(before)).ids
    token_ids = tokenizer.encode("".join(after), add_special_tokens=False).ids
    completion = "".join(stream(vocabulary, prompt_ids, token_ids))
    assert tokenizer.decode(prompt_ids) + completion == tokenizer.decode(prompt_ids + token_ids)


@both
def test_a_character_is_sent_whole_once_its_last_byte_arrives(vocabulary):
    emoji = vocabulary.tokenizer.encode("😀").ids[-4:]
    assert stream(vocabulary, [50], emoji) == ["", "", "", "😀", ""]


def test_a_reply_that_ends_inside_a_character_says_so():
    emoji = BYTE_LEVEL.tokenizer.encode("😀").ids[-4:]
    assert stream(BYTE_LEVEL, [50], emoji[:2]) == ["", "", "\ufffd"]


@given(st.lists(st.integers(0, BYTE_LEVEL.tokenizer.get_vocab_size() + 5)))
def test_any_ids_at_all_decode_as_the_tokenizer_does(token_ids):
    assert "".join(stream(BYTE_LEVEL, [50], token_ids)) == BYTE_LEVEL.tokenizer.decode(token_ids)


@given(st.lists(st.sampled_from(BYTE_LEVEL.tokenizer.encode("😀").ids[-4:]), min_size=40))
def test_a_long_run_of_broken_characters_decodes_as_the_tokenizer_does(token_ids):
    assert "".join(stream(BYTE_LEVEL, [50], token_ids)) == BYTE_LEVEL.tokenizer.decode(token_ids)


@both
def test_invalid_bytes_are_not_held_back_for_ever(vocabulary):
    *sent, flushed = stream(vocabulary, [50], vocabulary.tokenizer.encode("😀").ids[-1:] * 100)
    assert "".join(sent) + flushed == "\ufffd" * 100
    assert len(flushed) <= MAX_WAITING_IDS


letters = st.text("abc", max_size=3)


@given(st.lists(letters, min_size=1), st.lists(letters.filter(bool), max_size=3), st.booleans())
def test_stops_are_found_however_the_text_is_divided(pieces, stops, keep):
    whole = "".join(pieces)
    expected, should_stop = whole, False
    for end in range(len(whole), 0, -1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected, should_stop = whole[: end if keep else end - max(lengths)], True

    matcher, sent, stopped = StopMatcher(stops, keep=keep), "", False
    while pieces and not stopped:
        text, stopped = matcher.push(pieces.pop(0), is_last=not pieces)
        sent += text
    assert (sent, stopped) == (expected, should_stop)


def test_only_a_possible_beginning_waits_and_only_until_it_is_ruled_out():
    matcher = StopMatcher(["END"], keep=False)
    sent = [matcher.push(piece, is_last=False)[0] for piece in ["the E", "N", "tire E"]]
    assert sent == ["the ", "", "ENtire "]
