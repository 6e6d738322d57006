"""Ask `shardline check` about the real models that the shipped files name."""

import json

from tests.support.processes import Process

SIZES = "num_hidden_layers hidden_size num_attention_heads intermediate_size".split()
SHAPES = {
    "meta-llama/Meta-Llama-3-70B-Instruct": (80, 8192, 64, 28672),
    "meta-llama/Llama-3.3-70B-Instruct": (80, 8192, 64, 28672),
    "meta-llama/Llama-3.1-8B-Instruct": (32, 4096, 32, 14336),
    "meta-llama/Llama-3.2-3B-Instruct": (28, 3072, 24, 8192),
}


def fit_on_inf2(folder, env):
    config = dict(zip(SIZES, SHAPES[env.pop("MODEL_ID")], strict=True))
    config |= {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
    config |= {"max_position_embeddings": 131072, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    with Process("check", folder, "--instance", "inf2.48xlarge", "--json", env=env) as check:
        assert check.wait_for_exit() == 0
        return json.loads(check.log[check.log.index("{\n") :])["fit"]
