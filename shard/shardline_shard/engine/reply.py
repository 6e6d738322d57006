"""Turn one request's results into its outputs, and decide when it has ended."""

from collections.abc import Iterable

from shardline_proto.stops import StopMatcher
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Choice, Chunk, ChunkResult
from shardline_shard.base.request import Candidate, Finish, FinishReason, Output, Token
from shardline_shard.engine.sequence import Sequence
from shardline_shard.sampling.detokenizer import Detokenizer, Vocabulary


class Reply:
    def __init__(self, sequence: Sequence, vocabulary: Vocabulary) -> None:
        request = sequence.request
        self.sequence = sequence
        self._vocabulary = vocabulary
        self._eos_ids = frozenset() if request.ignore_eos else vocabulary.eos_ids
        self._eos_ids = self._eos_ids.union(request.stop_ids)
        self._text = Detokenizer(vocabulary, request.prompt_ids)
        self._stops = StopMatcher(request.stop, keep=request.keep_stop_text)
        self._position = len(request.generated_ids)
        self._num_drafted = 0  # tokens that took no step of their own
        for position, token_id in enumerate(request.generated_ids):
            if self._read(token_id, position)[1] is not None:
                raise RequestError(
                    ErrorCode.INVALID,
                    f"The request already ended at position {position} of generated_ids.",
                )

    def record(self, chunk: Chunk, result: ChunkResult | RequestError) -> list[Output]:
        """One output for each token; none for a stretch of prompt that nobody asked about."""
        if isinstance(result, RequestError):
            return [Output(end=result)]
        prompt = self._scored(chunk, result) if chunk.request.prompt_logprobs else ()
        if result.choice is None:
            return [Output(prompt)] if prompt else []
        if not result.confirmed:
            return [self._accept(prompt, result.choice)]
        outputs: list[Output] = []
        for choice in result.choices:
            self._num_drafted += bool(outputs)
            outputs.append(self._accept(prompt, choice))
            if outputs[-1].end:
                break
        return outputs

    def _scored(self, chunk: Chunk, result: ChunkResult) -> tuple[Candidate, ...]:
        prompt_ids = chunk.request.prompt_ids
        begins = 1 in chunk.scored or (len(prompt_ids), self._position) == (1, 0)
        first = [self._candidate(prompt_ids[0], None)] * begins
        return (*first, *(self._candidate(c.id, c.logprob, c.top) for c in result.scored))

    def _accept(self, prompt: tuple[Candidate, ...], choice: Choice) -> Output:
        token_id, position, vocabulary = choice.id, self._position, self._vocabulary
        text, reason = self._read(token_id, position)
        self._position = position + 1
        is_special = token_id in vocabulary.special_ids or token_id in self._eos_ids
        top = tuple(self._candidate(*scored) for scored in choice.top) if choice.top else ()
        piece = vocabulary.pieces[token_id]
        tokens = (Token(token_id, position, text, piece, choice.logprob, is_special, top),)
        if reason is None:
            return Output(prompt, tokens)
        request, found = self.sequence.request, self._stops.found
        counts = len(request.prompt_ids), position + 1, self.sequence.num_cached or 0
        return Output(
            prompt, tokens, Finish(reason, *counts, request.seed, self._num_drafted, found)
        )

    def _read(self, token_id: int, position: int) -> tuple[str, FinishReason | None]:
        """The text that a token releases, and the reason if it is the last."""
        text, reason, request = "", None, self.sequence.request
        if token_id in self._eos_ids:
            reason = FinishReason.EOS_TOKEN
            if request.keep_stop_text and token_id in request.stop_ids:
                text = self._text.push(token_id)
        else:
            text = self._text.push(token_id)
            if position + 1 >= request.max_new_tokens:
                reason = FinishReason.LENGTH
        if reason is not None:
            text += self._text.flush()
        if not request.stop or position < request.bans.min_new_tokens:
            return text, reason
        text, stopped = self._stops.push(text, is_last=reason is not None)
        return text, FinishReason.STOP_SEQUENCE if stopped else reason

    def _candidate(
        self, token_id: int, logprob: float | None, top: Iterable[tuple[int, float]] = ()
    ) -> Candidate:
        special = token_id in self._vocabulary.special_ids
        others = tuple(self._candidate(*each) for each in top)
        return Candidate(token_id, self._vocabulary.pieces[token_id], logprob, special, others)
