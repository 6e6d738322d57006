"""Sampling through HTTP, on a random model whose distributions are broad."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import tokenizers
from tests.support.models import Reference

PROMPT = "the quick brown"


def texts(server, prompt=PROMPT, **options):
    body = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True} | options
    return [choice["text"] for choice in server.post("/v1/completions", body).json()["choices"]]


def in_parallel(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def test_openais_edge_values_mean_what_its_clients_expect(tiny):
    greedy = [tiny.generate(PROMPT, max_new_tokens=24, ignore_eos=True)["generated_text"]]
    assert texts(tiny, temperature=0) == greedy
    assert texts(tiny, temperature=0, top_p=0.9, presence_penalty=0) == greedy
    assert texts(tiny, top_p=0) == greedy
    assert texts(tiny, top_p=1, seed=1) == texts(tiny, seed=1) != greedy


def test_a_seeded_request_is_the_same_in_company_and_the_others_stay_random(tiny):
    alone = texts(tiny, seed=5, max_tokens=200)
    unseeded = [lambda: texts(tiny, max_tokens=200)] * 4
    seeded, *others = in_parallel(lambda: texts(tiny, seed=5, max_tokens=200), *unseeded)
    assert seeded == alone
    assert len({text for [text] in [alone, *others]}) == 5


def test_a_reported_seed_repeats_its_reply(tiny):
    first = tiny.generate(PROMPT, do_sample=True, max_new_tokens=24)
    assert (
        tiny.generate(PROMPT, do_sample=True, max_new_tokens=24, seed=first["details"]["seed"])
        == first
    )


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({"seed": 1}, False),
        ({"temperature": 1, "top_p": 1}, False),
        ({"temperature": 0.5}, True),
        ({"top_k": 9}, True),
    ],
)
def test_tgis_routes_sample_when_tgi_would(tiny, parameters, samples):
    seed = tiny.generate(PROMPT, max_new_tokens=1, **parameters)["details"]["seed"]
    assert (seed is not None) == samples


def test_frequency_penalty_counts_a_requests_own_tokens_and_spares_its_neighbour(tiny, tiny_model):
    def run(**parameters):
        reply = tiny.generate(PROMPT, max_new_tokens=200, ignore_eos=True, **parameters)
        return reply["details"]["tokens"]

    penalised, neighbour = in_parallel(lambda: run(frequency_penalty=0.3), run)
    assert neighbour == run() != penalised

    prompt_ids, ids = tokenizers.byte_level().encode(PROMPT).ids, [t["id"] for t in penalised]
    logprobs = Reference(tiny_model).logprobs(prompt_ids + ids)[len(prompt_ids) - 1 : -1]
    chosen = torch.nn.functional.one_hot(torch.tensor(ids), logprobs.shape[1])
    expected = (logprobs - 0.3 * (chosen.cumsum(0) - chosen)).log_softmax(1).max(1)
    assert ids == expected.indices.tolist()
    assert [t["logprob"] for t in penalised] == pytest.approx(expected.values.tolist(), abs=2e-3)


def test_tgi_reports_logprobs_after_filters_and_openai_the_models_own(tiny):
    assert tiny.generate(PROMPT, top_k=1, max_new_tokens=1)["details"]["tokens"][0]["logprob"] == 0
    body = {
        "messages": [{"role": "user", "content": "x"}],
        "top_p": 0,
        "logprobs": True,
        "max_tokens": 1,
    }
    [choice] = tiny.post("/v1/chat/completions", body).json()["choices"]
    assert choice["logprobs"]["content"][0]["logprob"] < -0.1
