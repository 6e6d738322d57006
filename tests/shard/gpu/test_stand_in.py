"""The stand-in must punish what a real GPU would, or the other tests prove little."""

import gc

import pytest
import torch
from torch.nn import functional as F

from shardline_shard.base.config import ShardConfig
from shardline_shard.ops.gpu import kernels
from shardline_shard.ops.gpu.runtime import open_gpu
from tests.support.fake_gpu import H100


@pytest.fixture
def x(plug_in):
    plug_in()
    return torch.ones(2, device=open_gpu(ShardConfig("", device="cuda"), 0).device)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, torch.cuda.graph_pool_handle()):
        return graph, function()


def test_a_gpus_tensors_do_not_mix_with_the_hosts(x):
    assert (x * 2).device == torch.device("cuda", 0)
    assert (x.cpu() + torch.ones(2)).numpy().tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="found cuda:0 and cpu"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="found cuda:0 and cpu"):
        torch.ones(2)[x.long()]
    with pytest.raises(TypeError, match="numpy"):
        x[:1].numpy()


def test_a_replay_sees_its_buffers_and_no_value_of_the_host(x):
    factor = 2
    graph, out = captured(lambda: x * factor + 1)
    assert out.isnan().all()
    factor = 100
    x.fill_(3)
    graph.replay()
    assert out.tolist() == [7, 7]


def test_a_replay_on_a_freed_buffer_is_caught(x):
    buffers = [x.clone()]
    graph, _ = captured(lambda: buffers.pop() + 1)
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()


def test_the_end_of_a_graph_spoils_the_others_of_its_stream(x):
    graphs = [captured(lambda: x @ x)[0] for _ in range(2)]
    graphs[1].replay()
    del graphs[0]
    gc.collect()
    with pytest.raises(AssertionError, match="workspace that was freed"):
        graphs[0].replay()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.tolist(),
        lambda x: x.copy_(torch.ones(2)),
        lambda x: x[[0]],
        lambda x: x[None, [0]],
        lambda x: x[x > 0],
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_a_capture_cannot_involve_the_host(x, call):
    with pytest.raises(RuntimeError, match="capturing"):
        captured(lambda: call(x))


def test_a_stray_index_in_a_tensor_spoils_every_later_call(x):
    with pytest.raises(IndexError):
        x[2]
    assert x.tolist() == [1, 1]
    for call in (lambda: x[2 * x.long()], lambda: x + 1, torch.cuda.synchronize):
        with pytest.raises(RuntimeError, match="device-side assert"):
            call()


def test_a_kernels_stray_address_shows_only_once_the_host_waits(x):
    sizes = {"WIDTH": 2, "EPS": 0, "CENTRED": False, "UPDATE_SCALE": 1, "ROWS": 2, "COLUMNS": 2}
    kernels.add_norm[(1,)](x, None, x, None, x, 1, **sizes)
    assert x.tolist() == [1, 1]
    kernels.add_norm[(1,)](x, None, x, None, x, 2, **sizes)
    x += 1
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x.tolist()


def test_float32_products_are_rounded_while_tf32_is_allowed(x):
    x *= 1 + 2**-12
    assert (x @ x).item() > 2
    torch.backends.cuda.matmul.allow_tf32 = True
    assert (x @ x).item() == 2


def test_cudnn_plans_attention_for_each_length_while_it_is_enabled(plug_in):
    runtime = plug_in(H100)
    device = open_gpu(ShardConfig("", device="cuda"), 0).device
    torch.backends.cuda.enable_cudnn_sdp(True)
    for length in (1, 2, 2):
        F.scaled_dot_product_attention(*[torch.ones(1, 1, length, 8, device=device).half()] * 3)
    assert len(runtime.attention_plans) == 2


def test_a_queued_copy_arrives_only_once_the_host_has_waited_for_an_event_after_it(x):
    early, late = torch.cuda.Event(), torch.cuda.Event()
    early.record()
    arriving = x.to("cpu", non_blocking=True)
    late.record()
    early.synchronize()
    assert arriving.isnan().all()
    late.synchronize()
    assert arriving.tolist() == [1, 1]
