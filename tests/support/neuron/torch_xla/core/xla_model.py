import os

import torch

REDUCE_SUM = "sum"


def all_reduce(reduce_type, inputs, scale=1.0, groups=None, pin_layout=True):
    assert (reduce_type, scale) == (REDUCE_SUM, 1.0)
    if os.environ.get("XLA_ALWAYS_ALLREDUCE") != "1":  # the tracer is in a world of one
        return inputs.clone()
    [group] = groups
    return torch.ops.stand_in.all_reduce(inputs, len(group))
