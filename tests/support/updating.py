"""Update a model in this process, while a thread steps its engine as a shard's does."""

import threading
from collections import defaultdict
from contextlib import contextmanager
from contextvars import copy_context

from shardline_shard.base.request import Request
from shardline_shard.startup.versions import Catalog, Source
from tests.support.adapters import save_adapters
from tests.support.engines import random_prompts, tokens_of
from tests.support.models import Reference
from tests.support.processes import wait_until

ALL_LINEAR = {"target_modules": "all-linear"}


class Live:
    def __init__(self, model):
        self.model, self.outputs, self.error = model, defaultdict(list), None
        self.is_over, self.holds_back = False, set()

    def step_until_over(self):
        engine = self.model.engine
        try:
            self.model.updater._stager._enter_thread()
            while not self.is_over:
                for sequence, output in engine.step(wait=True):
                    if not sequence.request.on_logits:  # a probe confirms its own
                        self.outputs[sequence].append(output)
                        if sequence not in self.holds_back:
                            engine.confirm(sequence)
        except BaseException as error:
            self.error = error

    def update(self, path, name=None):
        """With a name, it is an adapter."""
        source = Source(
            copy_context().run(self.model.updater.stage, str(path), bool(name), ""), str(path)
        )
        old = self.model.versions.catalog
        adapters = {**old.adapters, name: source} if name else old.adapters
        self.model.versions.publish(
            Catalog(old.number + 1, old.weights if name else source, (), adapters)
        )

    def submit(self, prompt, count=6, name=""):
        versions = self.model.versions.choose(name, "", "")
        keys = {"weights": versions[0].key, "adapter": "".join(v.key for v in versions[1:])}
        request = Request(prompt, count, ignore_eos=True, versions=versions, **keys)
        return self.model.engine.submit(request)

    def finish(self, sequence, reference=None):
        """Returns its outputs."""
        own = self.outputs[sequence]
        wait_until(lambda: self.error or (own and own[-1].end), 200)
        if self.error:
            raise self.error
        del self.outputs[sequence]
        ids, logprobs = zip(*((t.id, t.logprob) for t in tokens_of(own)), strict=True)
        if reference:
            reference.assert_greedy(sequence.request.prompt_ids, ids, logprobs)
        return own


@contextmanager
def stepping(model):
    thread = threading.Thread(target=(live := Live(model)).step_until_over, daemon=True)
    thread.start()
    try:
        yield live
    finally:
        live.is_over = True
        live.submit((5,), 1)
        thread.join(60)


def assert_updates_match(model, root, old, new, count=6, **options):
    """`old` is being served. Adapters come before `new` does, and one of them carries over."""
    _, before = save_adapters(old, root, a=ALL_LINEAR | options, b=ALL_LINEAR | {"r": 3} | options)
    _, after = save_adapters(new, root / "unused", a=ALL_LINEAR | options)
    after["a"].model.load_adapter(root / "a", "default", is_trainable=False)
    [prompt] = random_prompts([70])
    with stepping(model) as live:
        for name in "ab":
            live.update(root / name, name)
        for names in ("", "a", "b"), ("b", "a"):
            for name, sequence in [(n, live.submit(prompt, count, n)) for n in names]:
                live.finish(sequence, before[name])
        running = live.submit(prompt, count, "b")
        live.update(new)
        fresh = [(live.submit(prompt, count, name), after[name]) for name in ("", "a")]
        live.finish(running, before["b"])
        for sequence, reference in fresh:
            assert live.finish(sequence, reference)[-1].end.cached_tokens == 0
        live.update(old)
        live.finish(live.submit(prompt, count), Reference(old))
