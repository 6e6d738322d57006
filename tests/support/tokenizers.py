"""Two small tokenizers, one of each kind that language models use."""

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SPECIALS = ["<s>", "</s>", "<|end|>"]
BOS, EOS, END = range(3)
TEXT = (
    "the quick brown fox jumps over the lazy dog and then one two three four five six seven "
    "red green blue north south east west stop here now please hello world"
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'pirate' %}{{ raise_exception('no pirates') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: north{% endif %}"
)


def byte_level():
    """As GPT-2 and Llama 3 have. Each word of TEXT is one token, after a space."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f" {TEXT}", "aaaaaaaa"], trainer)
    return _adding_bos(tokenizer)


def sentencepiece():
    """As Llama 2 has: a marker for spaces, which the start of a text also gets, and byte tokens."""
    words = [f"▁{word}" for word in dict.fromkeys(TEXT.split())]
    prefixes = {word[:length] for word in words for length in range(1, len(word) + 1)}
    longer = sorted(prefixes - {"▁"}, key=lambda piece: (len(piece), piece))
    pieces = [
        *SPECIALS,
        *(f"<0x{n:02X}>" for n in range(256)),
        "▁",
        *sorted(set(TEXT) - {" "}),
        *longer,
    ]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [(piece[:-1], piece[-1]) for piece in longer]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return _adding_bos(tokenizer)


def _adding_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer
