"""Train with TRL's asynchronous GRPO against a server: grpo.py MODEL URL OUTPUT_FOLDER

The trainer expects a GPU, so here its attention is torch's and it asks for no GPU's name. All that
speaks to the server is as TRL ships it.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.functional import scaled_dot_product_attention
from trl.trainer import async_grpo_trainer as grpo


def attend(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    for rows, seen in zip(
        *(pairwise(e.tolist()) for e in (cu_seqlens_q, cu_seqlens_k)), strict=True
    ):
        own = q[slice(*rows)], k[slice(*seen)], v[slice(*seen)]
        mask = torch.ones(len(own[0]), len(own[1]), dtype=bool).tril(len(own[1]) - len(own[0]))
        heads = (each.transpose(0, 1) for each in own)
        parts.append(
            scaled_dot_product_attention(*heads, mask, scale=softmax_scale, enable_gqa=True)
        )
    return torch.cat(parts, 1).transpose(0, 1)


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


if __name__ == "__main__":
    model, url, output = sys.argv[1:]
    grpo._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attend)
    grpo.get_peak_flops_per_device = lambda *_: None
    settings = grpo.AsyncGRPOConfig(
        output,
        vllm_server_base_url=url,
        max_steps=4,
        max_staleness=1,
        temperature=0.8,
        learning_rate=1e-2,
        num_generations=4,
        max_completion_length=6,
        per_device_train_batch_size=4,
        max_concurrent_rollouts=8,
        use_cpu=True,
        bf16=False,
        dtype="float32",
        save_strategy="no",
        report_to="none",
    )
    prompts = [{"prompt": [{"role": "user", "content": f"Say {n}"}]} for n in range(64)]
    trainer = grpo.AsyncGRPOTrainer(
        model,
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_list(prompts),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    Path(output, "history.json").write_text(json.dumps(trainer.state.log_history))
