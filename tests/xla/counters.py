"""What torch-xla has done. It is imported late, since the shard first sets its variables."""

from importlib import import_module


class Counters:
    """Counts from when it is made."""

    def __init__(self):
        self._metrics = import_module("torch_xla.debug.metrics")
        assert self._metrics.executed_fallback_ops() == []
        self._metrics.clear_all()

    def times(self, *metrics):
        return sum((self._metrics.metric_data(name) or [0])[0] for name in metrics)

    @property
    def executions(self):
        return self.times("ExecuteTime", "ExecuteReplicatedTime")

    def assert_only_ran_graphs(self):
        assert self.executions > 0
        assert self.times("CompileTime") == 0
        assert self._metrics.executed_fallback_ops() == []
        ops = {name for name in self._metrics.counter_names() if name.startswith("xla::")}
        assert ops, "torch-xla no longer counts the ops that it traces"
        assert all("copy" in op or "empty" in op or "_to_cpu" in op for op in ops), ops
