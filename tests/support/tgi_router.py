"""Call a shard as TGI's router does, and check each reply as strictly as that router needs."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from shardline_proto import tgi_pb2 as tgi
from shardline_proto import tgi_v2_pb2_grpc, tgi_v3_pb2_grpc

PROBE_ID = 2**64 - 1
TIMEOUT_S = 180  # only turns a hang into a failure
NEUTRAL = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1, "seed": 7}
IMAGE = tgi.InputChunk(image=tgi.Image(data=b"\xff\xd8", mimetype="image/jpeg;base64"))


@dataclass
class Received:
    generations: list = field(default_factory=list)

    @property
    def ending(self):
        return self.generations[-1].generated_text

    @property
    def text(self):
        tokens = [each.tokens for each in self.generations]
        assert self.ending.text == "".join(t.texts[0] for t in tokens if not t.is_special[0])
        assert self.ending.generated_tokens == len(tokens)
        return self.ending.text

    @property
    def ids(self):
        return [each.tokens.ids[0] for each in self.generations]

    @property
    def logprobs(self):
        return [each.tokens.logprobs[0] for each in self.generations]


class TgiRouter:
    def __init__(self, channel, version):
        stubs = {2: tgi_v2_pb2_grpc, 3: tgi_v3_pb2_grpc}[version]
        self.stub, self.version = stubs.TextGenerationServiceStub(channel), version
        self.received = defaultdict(Received)  # by request id

    def request(self, request_id, text, max_new_tokens=20, *, stop=(), ignore_eos=False, **fields):
        choosing = tgi.NextTokenChooserParameters.DESCRIPTOR.fields_by_name
        parameters = NEUTRAL | {name: fields.pop(name) for name in fields.keys() & set(choosing)}
        if self.version == 3:
            chunks = tgi.Input(chunks=[tgi.InputChunk(text=text)])
            fields = {"input_chunks": chunks, "add_special_tokens": True} | fields
        stopping = tgi.StoppingCriteriaParameters(
            max_new_tokens=max_new_tokens, stop_sequences=stop, ignore_eos_token=ignore_eos
        )
        return tgi.Request(
            id=request_id,
            inputs=text,
            parameters=parameters,
            stopping_parameters=stopping,
            **fields,
        )

    def endless(self, request_id):
        return self.request(request_id, "x", 400, ignore_eos=True)

    def start(self, max_input=None, max_total=None, max_prefill=4096):
        """The replies to ServiceDiscovery, Info and Warmup."""
        found = self.stub.ServiceDiscovery(tgi.ServiceDiscoveryRequest(), timeout=TIMEOUT_S)
        self.clear()
        info = self.stub.Info(tgi.InfoRequest(), timeout=TIMEOUT_S)
        length = max_input or max_prefill
        everything = {"temperature": 0.9, "top_k": 10, "top_p": 0.9, "typical_p": 0.9}
        everything |= {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "watermark": True}
        everything |= {"ignore_eos": True, "prefill_logprobs": True, "top_n_tokens": 20}
        new_tokens = max_total - length if max_total else 1
        fillers = [
            self.request(0, "filler " * length, new_tokens, truncate=length, **everything)
            for _ in range(0, max_prefill, length)
        ]
        if self.version == 3:
            fillers[0].input_chunks.chunks.append(IMAGE)
        warmup = tgi.WarmupRequest(
            batch=tgi.Batch(requests=fillers, size=len(fillers)),
            max_input_tokens=max_input,
            max_prefill_tokens=max_prefill,
            max_total_tokens=max_total,
        )
        return found, info, self.stub.Warmup(warmup, timeout=TIMEOUT_S)

    def clear(self, batch_id=None):
        self.stub.ClearCache(tgi.ClearCacheRequest(id=batch_id), timeout=TIMEOUT_S)

    def filter(self, batch_id, *kept):
        message = tgi.FilterBatchRequest(batch_id=batch_id, request_ids=kept)
        return self.stub.FilterBatch(message, timeout=TIMEOUT_S)

    def prefill(self, *requests, batch_id=0, **fields):
        batch = tgi.Batch(id=batch_id, requests=requests, size=len(requests))
        reply = self.stub.Prefill(tgi.PrefillRequest(batch=batch, **fields), timeout=TIMEOUT_S)
        for request in requests:
            self.received.pop(request.id, None)
        return self._note(reply, batch_id)

    def probe(self):
        v3 = {"blocks": [0], "slots": range(16)} if self.version == 3 else {}
        request = self.request(PROBE_ID, "liveness", 1, truncate=10, **v3)
        return self.prefill(request, batch_id=PROBE_ID)

    def decode(self, *batches):
        reply = self.stub.Decode(tgi.DecodeRequest(batches=batches), timeout=TIMEOUT_S)
        return self._note(reply, batches[0].id)

    def finish(self, batch):
        while batch.size:
            batch = self.decode(batch).batch
        return self.received

    def run(self, *requests):
        return self.finish(self.prefill(*requests).batch)

    def serve(self, arrivals, max_batch_size, leaves_after):
        """The router's loop. `arrivals` has the requests that come before each step, and a client
        in `leaves_after` goes away once it has that many tokens."""
        arrivals, queue, batches, num_batches = deque(arrivals), deque(), [], 0

        def without_leavers(reply, expected):
            assert [each.request_id for each in reply.generations] == expected
            batch = reply.batch
            counts = {i: len(self.received[i].generations) for i in batch.request_ids}
            live = [i for i, count in counts.items() if count != leaves_after.get(i)]
            if not live and batch.size:
                self.clear(batch.id)
            elif len(live) != batch.size:
                batch = self.filter(batch.id, *live).batch
                assert (batch.id, list(batch.request_ids)) == (reply.batch.id, live)
            return [batch] if live else []

        while arrivals or queue or batches:
            queue += arrivals.popleft() if arrivals else []
            room = max_batch_size - sum(batch.size for batch in batches)
            if new := [queue.popleft() for _ in range(min(room, len(queue)))]:
                reply = self.prefill(*new, batch_id=num_batches)
                batches += without_leavers(reply, [request.id for request in new])
                num_batches += 1
            if batches:
                expected = [i for batch in batches for i in batch.request_ids]
                batches = without_leavers(self.decode(*batches), expected)
        return self.received

    def _note(self, reply, batch_id):
        for generation in reply.generations:
            tokens = generation.tokens
            assert {*map(len, (tokens.ids, tokens.logprobs, tokens.texts, tokens.is_special))} == {
                1
            }
            self.received[generation.request_id].generations.append(generation)
        going = [
            each.request_id for each in reply.generations if not each.HasField("generated_text")
        ]
        assert reply.HasField("batch") == bool(going)
        assert (list(reply.batch.request_ids), reply.batch.size) == (going, len(going))
        assert not going or reply.batch.id == batch_id
        return reply
