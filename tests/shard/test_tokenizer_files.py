"""End tokens, added tokens, tokenizer formats and templates, as checkpoints store them."""

import io
import json
from collections import Counter
from dataclasses import replace

import pytest
import sentencepiece
import transformers
from tokenizers.processors import TemplateProcessing

from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request, Sampling
from shardline_shard.checkpoint.folder import Folder
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.tokenizer import read_text_format
from tests.support import tokenizers
from tests.support.engines import finish_all, generate, load, random_prompts, tokens_of
from tests.support.models import edit_json, save_tiny
from tests.support.processes import Http
from tests.support.streams import events

SETTINGS = "tokenizer_config.json"
SIZE = tokenizers.byte_level().get_vocab_size()


def read(folder, record=None, **config):
    return read_text_format([Folder(folder)], config, False, Record() if record is None else record)


def test_every_files_end_tokens_count(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[9, None, 8])
    edit_json(folder / SETTINGS, eos_token={"content": "<|end|>", "lstrip": False})
    assert read(folder, eos_token_id=7).eos_ids == (tokenizers.END, 7, 8, 9)


@pytest.mark.parametrize(
    ("model_type", "plain"), [("llama", False), ("llama", True), ("gpt_neox", False)]
)
def test_any_listed_end_id_ends_an_uneven_batch_that_has_no_pad_token(tmp_path, model_type, plain):
    save_tiny(tmp_path, model_type, intermediate_size=100)
    requests = [
        Request(prompt, 20, sampling=Sampling(temperature=1, seed=len(prompt)))
        for prompt in random_prompts([1, 9, 30])
    ]
    endless = generate(load(tmp_path).engine, [replace(r, max_new_tokens=4) for r in requests])
    endless = [[token.id for token in tokens] for tokens in endless]
    counts = Counter(token_id for ids in endless for token_id in ids)
    ends = [next(i for i in ids[::-1] if counts[i] == 1) for ids in endless]
    edit_json(tmp_path / "config.json", eos_token_id=ends[:2])
    edit_json(tmp_path / "generation_config.json", eos_token_id=ends[2])

    engine = load(tmp_path, disable_custom_kernels=plain).engine
    sequences = [engine.submit(request) for request in requests]
    outputs = finish_all(engine)
    for sequence, ids, end in zip(sequences, endless, ends, strict=True):
        *tokens, last = tokens_of(outputs[sequence])
        assert [token.id for token in (*tokens, last)] == ids[: ids.index(end) + 1]
        assert last.special  # which keeps it out of the reply's text


def test_a_tokenizer_class_that_no_library_knows_does_not_matter(folder):
    edit_json(folder / SETTINGS, tokenizer_class="FromTheFuture")
    assert read(folder).tokenizer.encode(" one").ids == tokenizers.byte_level().encode(" one").ids


def test_truncation_left_on_is_switched_off(folder):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(read(folder).tokenizer.encode(" one two three").ids) == 4


def test_hundreds_of_added_tokens_keep_their_ids_and_take_one_line(folder):
    added = {SIZE + n: {"content": f"<|reserved_{n}|>", "special": True} for n in range(300)}
    edit_json(folder / SETTINGS, added_tokens_decoder=added)
    tokenizer = read(folder, record := Record()).tokenizer
    assert tokenizer.encode("<|reserved_0|><|reserved_299|>").ids[1:] == [SIZE, SIZE + 299]
    assert len("\n".join(map(str, record))) < 500


def test_an_added_token_whose_id_is_taken_is_refused(folder):
    (folder / "added_tokens.json").write_text(json.dumps({"<tool>": 40}))
    with pytest.raises(Refusal, match="'<tool>' as added token 40"):
        read(folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", "mine"),
        ("chat_template.json", '{"chat_template": "mine"}'),
        (
            SETTINGS,
            '{"chat_template": [{"name": "rag", "template": "x"}, '
            '{"name": "default", "template": "mine"}]}',
        ),
    ],
)
def test_the_template_is_found_wherever_it_lives(folder, name, content):
    (folder / name).write_text(content)
    assert read(folder).chat_template == "mine"


@pytest.mark.parametrize(
    ("template", "is_broken"),
    [("{% for x in %}", True), ("{% generation %}{%- endgeneration %}", False)],
)
def test_a_template_that_does_not_parse_is_a_warning(folder, template, is_broken):
    (folder / "chat_template.jinja").write_text(template)
    read(folder, record := Record())
    assert [d.source for d in record if d.topic == "warning"] == ["chat_template.jinja"] * is_broken


def read_given(folder, path, record=None):
    record = Record() if record is None else record
    return read_text_format([Folder(folder)], {}, False, record, str(path))


def test_another_tokenizer_config_gives_the_template_and_the_tokens_it_prints(folder, tmp_path):
    (folder / "chat_template.jinja").write_text("the model's")
    given = {"chat_template": "mine", "eos_token": {"content": "<|end|>"}, "bos_token": None}
    (tmp_path / "chat.json").write_text(json.dumps(given, indent=1), "utf-8-sig", newline="\r\n")
    model, usual = load(folder, tokenizer_config_path=str(tmp_path / "chat.json")), load(folder)
    assert model.chat_template == "mine"
    assert model.special_tokens == {"bos_token": "<s>", "eos_token": "<|end|>"}
    assert model.tokenizer_json == usual.tokenizer_json
    assert model.fingerprint != usual.fingerprint


def test_a_tokenizer_config_with_no_template_takes_the_one_beside_it_or_warns(folder, tmp_path):
    (path := tmp_path / SETTINGS).write_text('{"eos_token": "</s>"}')
    assert read_given(folder, path, record := Record()).chat_template == tokenizers.TEMPLATE
    assert [d.source for d in record if d.topic == "warning"] == ["--tokenizer-config-path"]
    (tmp_path / "chat_template.jinja").write_text("beside")
    assert read_given(folder, path).chat_template == "beside"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (".", None, "is not a file"),
        ("absent.json", None, "absent.json does not exist"),
        ("tokenizer.json", None, "tokenizer.json has neither a chat template nor special tokens"),
        ("config.json", None, "config.json has neither a chat template"),
        ("model.safetensors", None, "model.safetensors is not UTF-8"),
        ("mine.jinja", "{{ messages }}", "mine.jinja is a bare template"),
        ("mine.yaml", "chat_template: x", "mine.yaml is not valid JSON"),
        ("mine.json", '{"chat_template": 3}', "mine.json: .*chat_template"),
    ],
)
def test_a_wrong_kind_of_tokenizer_config_is_refused_by_name(folder, name, content, cause):
    if content:
        (folder / name).write_text(content)
    with pytest.raises(Refusal, match=f"^--tokenizer-config-path cannot be used.*{cause}"):
        read_given(folder, folder / name)


def test_a_tokenizer_that_appends_an_end_token_is_a_warning(folder):
    tokenizer = tokenizers.byte_level()
    tokenizer.post_processor = TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", tokenizers.EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    read(folder, record := Record())
    assert any("ends each raw prompt" in d.value for d in record if d.topic == "warning")


def test_only_tokenizer_model_and_a_jinja_template_serve_as_in_transformers(tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tokenizers.TEXT]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    save_tiny(tmp_path, vocab_size=340, eos_token_id=2)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(trained.getvalue())
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[{{ messages[0].content }}]\n")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}
    (tmp_path / SETTINGS).write_text(json.dumps(settings))
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text, messages = "the lazy fox é", [{"role": "user", "content": "hello world"}]

    with Http("serve", "--model-id", tmp_path) as server:
        ids = [token["id"] for token in server.ready().post("/tokenize", {"inputs": text}).json()]
        pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
        assert ids == reference.encode(text) == pieces.encode(text, add_bos=True)

        body = {"inputs": text, "parameters": {"max_new_tokens": 20, "ignore_eos": True}}
        stream = events(server.post("/generate_stream", body))
        joined = "".join(e["token"]["text"] for e in stream if not e["token"]["special"])
        assert joined == server.post("/generate", body).json()["generated_text"]
        assert server.post("/generate", {"inputs": "the " * 600}).status_code == 422

        chat = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1}).json()
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert chat["usage"]["prompt_tokens"] == len(expected)


def test_a_token_beyond_the_embedding_is_a_warning_and_then_a_422(folder):
    edit_json(folder / SETTINGS, added_tokens_decoder={SIZE: {"content": "<pad>", "special": True}})
    with Http("serve", "--model-id", folder) as server:
        refused = server.ready().post("/generate", {"inputs": "one <pad>"})
        assert (refused.status_code, "'<pad>'" in refused.json()["error"]) == (422, True)
        assert server.generate("one", max_new_tokens=1)["details"]["generated_tokens"] == 1
        assert "1 tokens lie beyond" in next(x for x in server.log.splitlines() if "WARNING" in x)
