import os
import re
from dataclasses import fields

import pytest
from cryptography.hazmat.primitives import serialization

from shardline.arguments import COMMANDS, UsageError, make_config, parse
from shardline.settings import HINTS, SETTINGS
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig
from tests.support.breadth import mostly_slow
from tests.support.certificates import Authority


def given(*flags, **variables):
    settings = parse(["serve", *flags], {"MODEL_ID": "m"} | variables)[1]
    assert settings.pop("model_id") == "m"
    return settings


def test_every_setting_reaches_a_process_and_every_field_has_a_setting():
    declared = {field.name for config in (RouterConfig, ShardConfig) for field in fields(config)}
    assert {setting.name for setting in SETTINGS} == declared - {"owns_shards", "keep_folder"}


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        (["--port=1"], {"PORT": "2"}, {"port": 1}),
        (["-p", "1"], {}, {"port": 1}),
        ([], {"PORT": " 2\r", "DTYPE": ""}, {"port": 2}),
        (["--max-input-length", "9"], {}, {"max_input_tokens": 9}),
        ([], {"MAX_INPUT_LENGTH": "9", "MAX_INPUT_TOKENS": "9"}, {"max_input_tokens": 9}),
        (["--disable-custom-kernels"], {}, {"disable_custom_kernels": True}),
        ([], {"DISABLE_CUSTOM_KERNELS": "True"}, {"disable_custom_kernels": True}),
        ([], {"PREFIX_CACHING": "0"}, {"prefix_caching": False}),
        ([], {"HOSTNAME": "my-pod-7d9f"}, {}),
        (["--hostname", "localhost"], {}, {"hostname": "127.0.0.1"}),
        ([], {"HF_TOKEN": "a", "HUGGINGFACE_TOKEN": "b"}, {"hub_token": "a"}),
        (["--enable-prefill-logprobs", "--max-waiting-tokens", "7"], {}, {}),
        ([], {"NUM_SHARD": "2", "SHARDED": "true"}, {"num_shard": 2, "sharded": True}),
        ([], {"RANK": "3", "WORLD_SIZE": "4", "MASTER_PORT": "tcp://10.0.0.7:80"}, {}),
    ],
)
def test_flags_and_variables_read_as_tgis_do(flags, variables, expected):
    assert given(*flags, **variables) == expected


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--num-shard=2", "--sharded=false"], {}, "--sharded is false"),
        (["--num-shard=1", "--sharded=true"], {}, "2 or more"),
        (["--num-shard=3", "--num-nodes=2"], {}, "must be a multiple"),
        (["--node-rank=1"], {}, "must be less than --num-nodes"),
        (["--num-nodes=2", "--master-addr=a"], {}, "give --node-rank and --master-addr"),
        (["--num-nodes=2", "--master-addr=a", "--node-rank=0", "--replicas=2"], {}, "Leave out"),
        (["--model-id", ""], {}, "not empty"),
        (["--quantize", "exl2"], {}, "one of int8"),
        (["--port", "http"], {}, "--port is 'http', but must be a whole number"),
        ([], {"MAX_BATCH_SIZE": "0"}, "MAX_BATCH_SIZE is '0'"),
        (["--dtype", "int4"], {}, "one of float32, bfloat16, float16"),
        (["--hostname", "example.org"], {}, "an IP address"),
        ([], {"MODEL_ID": ""}, "Give --model-id, or set MODEL_ID"),
        ([], {"MAX_INPUT_LENGTH": "8", "MAX_INPUT_TOKENS": "9"}, "differ"),
        (["--max-input-tokens=9", "--max-total-tokens=9"], {}, "must be less than"),
        (["--max-total-tokens=9", "--max-batch-total-tokens=8"], {}, "must not exceed"),
        (["--max-input-tokens=8", "--max-input-length=9"], {}, "differ"),
        ([], {"LOG_LEVEL": "loud"}, "LOG_LEVEL is 'loud', but must be debug, info"),
        (["--otlp-endpoint=http://a:4318/v1/traces"], {}, "gRPC port, with no path"),
        (["--otlp-endpoint=http://me:secret@a"], {}, "--otlp-endpoint is 'http://...@a'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(flags, variables, message):
    with pytest.raises(UsageError, match=message):
        given(*flags, **variables)


def test_a_router_takes_many_shards():
    expected = {"shard": ("a:1", "unix:///b")}
    assert parse(["router", "--shard", "a:1", "--shard", "unix:///b"], {})[1] == expected
    assert parse(["router"], {"SHARDLINE_SHARD": "a:1, unix:///b"})[1] == expected


def test_the_hub_token_does_not_show_in_a_printed_config():
    config = make_config(ShardConfig, {"model_id": "m", "hub_token": "secret"})
    assert "secret" not in repr(config)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shard --tls-cert cert", "--tls-cert is set, so give --tls-key too"),
        ("shard --tls-key key", "--tls-key is set, so give --tls-cert too"),
        ("shard --tls-client-ca ca", "--tls-client-ca is set, so give --tls-cert too"),
        ("shard --tls-cert missing --tls-key key", "--tls-cert must be .*No such file"),
        ("shard --tls-cert . --tls-key key", "--tls-cert must be .*Is a directory"),
        ("shard --tls-cert pipe --tls-key key", "--tls-cert must be a regular file"),
        ("shard --tls-cert key --tls-key key", "--tls-cert must be .* holds a certificate"),
        ("shard --tls-cert cert --tls-key cert", "--tls-key must be .* holds a private key"),
        ("shard --tls-cert ca --tls-key key", "--tls-key must be .*mismatch"),
        ("shard --tls-cert cert --tls-key locked", "--tls-key must be .* no password"),
        ("shard --tls-cert cert --tls-key key --tls-client-ca torn", "--tls-client-ca .*damaged"),
        ("router --shard-tls-name a", "give --shard-tls-ca too"),
        ("router --shard-tls-cert cert --shard-tls-key key", "give --shard-tls-ca too"),
        ("router --shard-tls-ca key", "--shard-tls-ca must be"),
        ("health a:1 --shard-tls-ca ca --shard-tls-cert cert", "give --shard-tls-key too"),
    ],
)
def test_a_bad_tls_file_is_refused_by_its_flag(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    for path, name in zip(Authority(tmp_path).issue("a"), ("cert", "key"), strict=True):
        path.rename(name)
    os.mkfifo("pipe")
    (tmp_path / "torn").write_text("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    key = serialization.load_pem_private_key((tmp_path / "key").read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = key.private_bytes(*form, serialization.BestAvailableEncryption(b"password"))
    (tmp_path / "locked").write_bytes(locked)
    with pytest.raises(UsageError, match=message):
        parse(line.split(), {"MODEL_ID": "m", "SHARDLINE_SHARD": "a:1"})


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--cache-dir", "{}"),
        ("--huggingface-hub-cache", "{}"),
        ("--huggingface-hub-cache", "{}/inside"),
        ("--listen", "unix://{}"),
    ],
)
def test_a_file_in_place_of_a_folder_or_socket_is_refused_by_its_flag(tmp_path, flag, value):
    argv = ["shard", "--model-id=m", flag, value.format(path := tmp_path / "f")]
    assert len(parse(argv, {})[1]) == 2
    path.touch()
    with pytest.raises(UsageError, match=f"^{flag} is .* file"):
        parse(argv, {})


def test_a_misspelt_flag_is_named_and_its_value_is_not(capsys):
    with pytest.raises(SystemExit):
        given("--apikey", "secret", "--key=secret")
    assert capsys.readouterr().err.endswith("unrecognized arguments: --apikey --key\n")


def test_a_key_given_in_place_of_its_path_is_not_repeated(tmp_path):
    cert, key = Authority(tmp_path).issue("a")
    variables = {"MODEL_ID": "m", "SHARDLINE_TLS_KEY": key.read_text()}
    with pytest.raises(UsageError, match="--tls-key must be the path") as caught:
        parse(["shard", "--tls-cert", str(cert)], variables)
    assert key.read_text().splitlines()[1] not in str(caught.value)


def test_serve_does_not_let_anyone_believe_that_it_has_tls():
    with pytest.raises(UsageError, match="SHARDLINE_TLS_CERT is set, but `serve`"):
        given(SHARDLINE_TLS_CERT="cert")


REHEARSALS = ("check", "compile", "verify")
PASTED = (
    "--model-id m --dtype float16 --max-concurrent-requests 9 -p 80 --hostname 0.0.0.0 -g 5 "
    "--api-key secret --disable-grammar-support --skip-self-check --replicas 2 --usage-stats off"
).split()


@pytest.mark.parametrize("command", REHEARSALS)
def test_a_command_line_pasted_from_serve_is_accepted(command, caplog):
    caplog.set_level("INFO")
    served, pasted = (parse([name, *PASTED], {})[1] for name in ("serve", command))
    own = COMMANDS[command].fields.keys()
    assert {n: pasted[n] for n in pasted.keys() - {"instance", "json"}} == {
        name: served[name] for name in served.keys() & own
    }
    assert re.search(f"nothing to do in `{command}`: .*--max-concurrent-requests", caplog.text)
    assert "secret" not in caplog.text


@pytest.mark.parametrize("command", mostly_slow(REHEARSALS, "check"))
def test_each_flag_of_serve_is_refused_in_serves_words_if_its_value_is_bad(command):
    for setting in (each for each in COMMANDS["serve"].settings if each.has_flag):
        messages = set()
        for name in ("serve", command):
            with pytest.raises(UsageError) as caught:
                parse([name, f"{setting.flag}="], {"MODEL_ID": "m"})
            messages.add(str(caught.value))
        assert len(messages) == 1


@pytest.mark.parametrize("command", REHEARSALS)
def test_the_model_is_an_argument_or_a_flag(command):
    for words in (["m"], ["--model-id", "m"], ["--port", "1", "m", "--model-id=m"]):
        assert parse([command, *words], {"MODEL_ID": "other"})[1]["model_id"] == "m"
    with pytest.raises(UsageError, match="--model-id and the argument differ"):
        parse([command, "m", "--model-id", "other"], {})


def test_a_command_line_of_vllms_means_the_same():
    words = (
        "serve m --host 127.0.0.1 --max-model-len 9 -tp 2 --gpu-memory-utilization 0.5 "
        "--dtype auto "
        '--served-model-name a b --lora-modules c=./d {"name":"e","path":"f"} --chat-template t'
    )
    assert parse(words.split(), {})[1] == {
        "model_id": "m",
        "hostname": "127.0.0.1",
        "max_total_tokens": 9,
        "num_shard": 2,
        "cuda_memory_fraction": 0.5,
        "dtype": None,
        "served_model_name": ("a", "b"),
        "lora_adapters": ("c=./d", "e=f"),
        "chat_template": "t",
    }
    with pytest.raises(UsageError, match="--tool-call-parser is vLLM's: leave it out"):
        given("--tool-call-parser", "hermes")


def test_a_hint_names_only_flags_that_exist():
    known = {flag for setting in SETTINGS for flag in (setting.flag, *setting.list_flags)}
    assert set(re.findall(r"--[a-z-]+", " ".join(HINTS.values()))) <= known


def test_help_has_ten_flags_first_and_then_each_other_once(capsys):
    with pytest.raises(SystemExit):
        parse(["serve", "--help"], {})
    text = capsys.readouterr().out.partition("Most often needed:")[2]
    first, listed = (
        re.findall(r"^  (--[a-z-]+)", t, re.MULTILINE) for t in (text.split("\n\n")[0], text)
    )
    assert len({*first} - {"--lora-modules"}) == 10
    assert len(listed) == len({*listed}) > 50
