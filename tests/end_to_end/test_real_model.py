"""SmolLM2 from the Hub, through HTTP, against transformers."""

import openai
import torch
import transformers

from tests.support.models import GPT2, SMOLLM2
from tests.support.processes import Http

MESSAGES = [{"role": "user", "content": "Name three rivers in Europe."}]


def test_a_first_start_downloads_and_then_chats_as_transformers_does(tmp_path):
    flags = ("--dtype", "float32", "--huggingface-hub-cache", tmp_path)
    with Http("serve", *flags, env={"MODEL_ID": SMOLLM2}, self_check=True) as server:
        client = openai.OpenAI(base_url=f"{server.ready().url}/v1", api_key="unused")
        reply = client.chat.completions.create(
            model="tgi", messages=MESSAGES, temperature=0, max_tokens=40
        )
        assert "Downloaded 269 MB" in server.log
        assert len(server.get("/info").json()["model_sha"]) == 40

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    length = prompt["input_ids"].shape[1]
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=40)[0, length:]
    assert reply.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(expected))


def test_a_model_that_is_not_in_the_cache_is_refused_offline(tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HUGGINGFACE_HUB_CACHE": str(tmp_path)}
    with Http("serve", "--model-id", GPT2, env=env) as server:
        assert server.wait_for_exit() == 1
        assert "not in the cache, and HF_HUB_OFFLINE is set" in server.log.splitlines()[-1]
