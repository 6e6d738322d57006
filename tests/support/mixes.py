"""Draw a mix of features, play it on the real engine, and compare with the plain path.

A feature that must not change the tokens is drawn in `draw_engine` or `play`. One that belongs to
a request, and must mean the same in any company, is drawn in `draw_request`.
"""

import random
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from shardline_proto.shard_pb2 import Grammar
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.request import Bans, Finish, Request, Sampling
from shardline_shard.engine.engine import Engine
from tests.support import tokenizers
from tests.support.engines import finish_all

GRAMMARS = [
    Grammar(regex="[a-z ]+"),
    Grammar(regex="[a-z ]{30,60}"),
    Grammar(json_schema='{"type": "array", "items": {"enum": ["red", "one", 1]}, "minItems": 4}'),
]
WORDS = range(260, 340)  # the ids of whole words and their parts
_EXPECTED = {}  # by seed and model


@dataclass
class Case:
    """A request, and what it has been given."""

    request: Request
    grammar: Grammar | None
    outputs: list = field(default_factory=list)

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    def submit(self, model, engine):
        """It resumes, if it has been given anything."""
        ids = tuple(token.id for token in self.tokens)
        guide = model.grammars.guide(self.grammar, ids) if self.grammar else None
        if guide:
            guide.compiled.result()  # or the mix would depend on the clock
        scores = self.request.prompt_logprobs and not ids
        own = replace(self.request, generated_ids=ids, guide=guide, prompt_logprobs=scores)
        return engine.submit(own)


def variant(engine, limits, **capabilities):
    """A new engine, with an empty cache, on the same device."""
    can = replace(engine.capabilities, **capabilities)
    return Engine(engine._executor, can, replace(engine.limits, **limits), engine.vocabulary)


def plainly(model, request, grammar):
    """Alone, whole, and one token a step."""
    engine = variant(
        model.engine, {"max_draft_tokens": 0}, chunks_prompts=False, reuses_prefixes=False
    )
    case = Case(request, grammar)
    sequence = case.submit(model, engine)
    case.outputs = finish_all(engine)[sequence]
    return case


def draw_request(rng, model, openings):
    """The prompt holds the model's own answer with a few edits, so drafts are partly right."""

    def sometimes(value, otherwise, chance=0.3):
        return value if rng.random() < chance else otherwise

    # The bias keeps the text to a few words, and now and then lets it end.
    bias = [(word, 6.0) for word in rng.sample(WORDS, 5)] + sometimes(
        [(tokenizers.EOS, 5.5)], [], 0.5
    )
    sampling = Sampling(
        repetition_penalty=sometimes(1.1, 1.0),
        frequency_penalty=sometimes(0.3, 0.0),
        presence_penalty=sometimes(0.5, 0.0),
        logit_bias=sometimes(tuple(bias), (), 0.4),
        temperature=sometimes(0.3, 0.0, 0.4),
        top_k=sometimes(5, None),
        top_p=sometimes(0.8, 1.0),
        typical_p=sometimes(0.9, 1.0, 0.1),
        seed=rng.getrandbits(64),
    )
    opening, cue = tuple(rng.choice(openings)), tuple(rng.choices(WORDS, k=3))
    grammar = sometimes(rng.choice(GRAMMARS), None)
    request = Request(
        opening + cue,
        rng.randint(20, 32),
        sampling=sampling,
        top_n_tokens=sometimes(3, 0),
        prompt_logprobs=sometimes(True, False, 0.15),
        sampler_logprobs=sometimes(True, False),
        keep_stop_text=sometimes(True, False),
        adapter=rng.choice(["", *model.adapters]),
    )
    answer = plainly(model, request, grammar).tokens
    copy = [token.id for token in answer] + rng.choices(WORDS, k=4)
    for at in range(rng.randint(5, 8), len(copy), rng.randint(8, 12)):
        removed, added = rng.choice([(0, 1), (0, 1), (0, 2), (1, 1), (1, 0)])
        copy[at : at + removed] = rng.choices(WORDS, k=added)
    late = "".join(token.text for token in answer[len(answer) * 2 // 3 :][:2])[1:]
    stop = sometimes((late,), ()) if late else ()
    request = replace(request, prompt_ids=(*opening, *cue, *copy, *cue), stop=stop)
    return _with_bans(random.Random(sampling.seed), request, [t.id for t in answer]), grammar


def _with_bans(rng, request, answer):
    """They rule out parts of the answer, which drafts from the prompt will then propose."""
    request = replace(request, priority=rng.choice([0, 0, -1, 1]))
    if len(answer) < 12 or rng.random() < 0.7:
        return request
    return replace(
        request,
        sampling=replace(request.sampling, min_p=rng.choice([0, 0.2])),
        stop_ids=(answer[rng.randrange(len(answer))],),
        bans=Bans((), (tuple(answer[3:5]), tuple(answer[8:11])), rng.choice([0, 12])),
        cache_salt=rng.choice(["", "salt"]),
    )


def draw_cases(rng, model):
    """Each has been played plainly."""
    size = model.engine.limits.block_size
    openings = [rng.choices(WORDS, k=rng.randint(size, 2 * size)) for _ in range(2)]
    drawn = [draw_request(rng, model, openings) for _ in range(3)]
    expected = [plainly(model, *each) for each in drawn]
    # A next turn reads the KV that its first one generated.
    first = expected[0]
    turn = (*first.request.prompt_ids, *(token.id for token in first.tokens), WORDS[0])
    return [*expected, plainly(model, Request(turn, 4, adapter=first.request.adapter), None)]


def draw_engine(rng, engine, requests):
    whole, chunks = engine.limits, rng.random() < 0.8
    length = max(len(r.prompt_ids) + r.max_new_tokens for r in requests)
    step_tokens = rng.choice([5, whole.block_size, 37, 256])
    longest = whole.blocks_held(length, max(step_tokens, 9) if chunks else length)
    limits = {
        "max_draft_tokens": rng.choice([0, 0, 3, 8, 8, 8]),
        "max_batch_prefill_tokens": step_tokens,
        "max_outputs_ahead": rng.choice([2, 32]),
        "num_blocks": rng.choice([longest, longest + 2, 2 * longest, whole.num_blocks]),
    }
    if whole.num_slots:
        limits |= {"max_batch_size": 3, "num_slots": rng.choice([4, 6, whole.num_slots])}
    return variant(
        engine,
        limits,
        chunks_prompts=chunks,
        reuses_prefixes=rng.random() < 0.8,
        is_asynchronous=rng.random() < 0.5,
    )


def play(rng, model, engine, cases, seen):
    """Requests arrive at any time, are collected late, and are dropped and resumed."""
    waiting, running, unconfirmed = list(cases), {}, []
    for _ in range(100_000):
        if not (waiting or running):
            return
        if waiting and rng.random() < 0.5:
            try:
                running[waiting[0].submit(model, engine)] = waiting[0]
                del waiting[0]
            except RequestError as error:
                if error.code is not ErrorCode.BUSY:
                    raise
        outputs = engine.step()
        if any(sequence.is_compiling for sequence in running):
            seen["sat out"] += 1
            time.sleep(0 if outputs else 0.0005)
        for sequence, output in outputs:
            running[sequence].outputs.append(output)
            unconfirmed.append(sequence)
            if output.end:
                del running[sequence]
                seen["cached"] += bool(getattr(output.end, "cached_tokens", 0))
        for sequence, chunk in engine.last_plan.items():
            num_right = sum(own is sequence for own, _ in outputs) - 1
            seen["partly right"] += 0 < num_right < chunk.num_drafted
            seen["chunked"] += not chunk.samples
        if (begun := [s for s, case in running.items() if case.tokens]) and rng.random() < 0.03:
            engine.cancel(sequence := rng.choice(begun))
            waiting.append(running.pop(sequence))
            seen["resumed"] += 1
        while unconfirmed and rng.random() < 0.9:
            engine.confirm(unconfirmed.pop(0))
    raise AssertionError("the engine stopped making progress")


def assert_mix_changes_nothing(seed, model, engine, tolerance=0.0):
    """`engine` holds the same weights as `model`. Returns which hard branches were taken."""
    if (key := (seed, model.fingerprint)) not in _EXPECTED:
        _EXPECTED[key] = draw_cases(random.Random(seed), model)
    rng, seen, expected = random.Random(f"play {seed}"), Counter(), _EXPECTED[key]
    cases = [Case(each.request, each.grammar) for each in expected]
    engine = draw_engine(rng, engine, [case.request for case in cases])
    play(rng, model, engine, cases[:-1], seen)
    play(rng, model, engine, cases[-1:], seen)
    for case, plain in zip(cases, expected, strict=True):
        end = case.outputs[-1].end
        assert isinstance(end, Finish), end
        assert end.reason == plain.outputs[-1].end.reason, f"seed {seed}"
        (ours, our_logprobs), (theirs, their_logprobs) = _told(case), _told(plain)
        assert ours == theirs, f"seed {seed}"
        assert all(
            abs(a - b) <= tolerance for a, b in zip(our_logprobs, their_logprobs, strict=True)
        ), f"seed {seed}"
        seen[end.reason.name] += 1
    assert engine.load().kv_tokens_used == 0
    seen["preempted"] += engine.counters().set_asides
    return seen


def _told(case):
    """Its ids and text, and all its logprobs."""
    prompt = [token for output in case.outputs for token in output.prompt_tokens]
    listed = [each for token in (*prompt[1:], *case.tokens) for each in (token, *token.top)]
    return [(t.position, t.id, t.text) for t in case.tokens], [each.logprob for each in listed]
