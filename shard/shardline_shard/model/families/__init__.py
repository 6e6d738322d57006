"""How each model family differs. The decoder has no other knowledge of families."""

from shardline_shard.model.families import deepseek, gemma, hybrids, llama, openai, qwen
from shardline_shard.model.family import Family

FAMILIES = {
    each.model_type: each
    for module in (llama, qwen, gemma, openai, hybrids, deepseek)
    for each in vars(module).values()
    if isinstance(each, Family)
}
