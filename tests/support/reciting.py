"""Take a chat from its prompt, through the shard's own masks, to the router's reader."""

from functools import cache
from types import SimpleNamespace

import msgspec
import numpy as np

from shardline_proto import shard_pb2 as pb
from shardline_router.api.openai import ChatBody
from shardline_router.generation import Token
from shardline_router.prompt.conversation import write_chat
from shardline_router.prompt.encoder import Encoder
from shardline_router.prompt.lark import reply_grammar
from shardline_router.prompt.reader import ReplyReader
from shardline_shard.sampling.detokenizer import Detokenizer, Vocabulary
from shardline_shard.sampling.grammar import Grammars
from tests.support import tokenizers


@cache
def vocabulary(kind, *markers):
    """Markers are special tokens (on SentencePiece), ordinary added tokens, or only text."""
    tokenizer = tokenizers.sentencepiece() if kind == "special" else tokenizers.byte_level()
    if kind != "text":
        (tokenizer.add_special_tokens if kind == "special" else tokenizer.add_tokens)([*markers])
    return SimpleNamespace(
        words=Vocabulary(tokenizer, [tokenizers.EOS]),
        masks=Grammars(tokenizer.to_str(), tokenizer.get_vocab_size(), [tokenizers.EOS]),
        encoder=Encoder(tokenizer, eos_ids=[tokenizers.EOS]),
    )


class Chat:
    def __init__(self, template, vocabulary, content=None, **body):
        self.words, self._masks = vocabulary.words, vocabulary.masks
        prompt = msgspec.convert(body, ChatBody).prompt()
        model = SimpleNamespace(template=template, encoder=vocabulary.encoder)
        self.text, self.layout = write_chat(model, prompt)
        self.grammar = reply_grammar(self.layout, prompt.tools, content, prompt.most_thought)

    def generate(self, choose):
        """`choose` is given the allowed ids, and returns one or None."""
        own = self.grammar
        guide = own and self._masks.guide(pb.Grammar(**{own.kind: own.text}), ())
        ids, tokens, stream = [], [], Detokenizer(self.words, [100])
        while ids[-1:] != [tokenizers.EOS]:
            size = self.words.tokenizer.get_vocab_size()
            allowed = np.flatnonzero(guide.allowed(ids, 0)).tolist() if guide else range(size)
            if (token_id := choose(allowed)) is None:
                return None
            piece, special = self.words.pieces[token_id], token_id in self.words.special_ids
            tokens.append(Token(token_id, len(ids), stream.push(token_id), piece, 0, special, ()))
            ids.append(token_id)
        streamed = read(self.layout, [[token] for token in tokens])
        assert read(self.layout, [tokens]) == streamed
        return streamed

    def recite(self, reply):
        """What is read from this reply, or None if the grammar forbids it.

        It ends early at a token that the layout says ends a turn.
        """
        rest, words = reply.encode(), self.words
        spellings = self._masks._tokenizer.result()
        ends = tuple(words.pieces[each].encode() for each in (*self.layout.end_ids, tokenizers.EOS))

        @cache
        def spelled(token_id):
            is_marker = spellings.is_special_token(token_id)
            return (
                words.pieces[token_id].encode() if is_marker else spellings.decode_bytes([token_id])
            )

        def choose(allowed):
            nonlocal rest
            if not rest or rest.startswith(ends):
                return tokenizers.EOS if tokenizers.EOS in allowed else None
            fitting = [(len(own), i) for i in allowed if rest.startswith(own := spelled(i))]
            length, token_id = max(fitting, default=(0, None))
            rest = rest[length:]
            return token_id

        return self.generate(choose)


def read(layout, groups):
    reader, reasoning, content, calls = ReplyReader(layout), "", "", []
    for index, group in enumerate(groups):
        parts = reader.read(group, is_last=index == len(groups) - 1)
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for part in parts.calls:
            calls += [(part.name, "")] * bool(part.id)
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return reasoning, content, calls
