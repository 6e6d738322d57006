"""From a command line and an environment to frozen configs. A flag beats its variable."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from importlib.metadata import version
from typing import Any, TypeVar

from shardline import values
from shardline.settings import IDLE_FLAGS, SETTINGS, UNSUPPORTED, Setting
from shardline_router.config import RouterConfig
from shardline_shard.config import ShardConfig

log = logging.getLogger(__name__)

ConfigT = TypeVar("ConfigT", RouterConfig, ShardConfig)


class UsageError(Exception):
    """A setting is missing, malformed or at odds with another."""


@dataclass(frozen=True)
class Command:
    help: str
    configs: tuple[type[RouterConfig] | type[ShardConfig], ...]
    chooses: tuple[str, ...] = ()  # settings that the command decides for itself

    @property
    def fields(self) -> dict[str, Field[Any]]:
        own = (field for config in self.configs for field in fields(config))
        return {field.name: field for field in own if field.name not in self.chooses}

    @property
    def settings(self) -> list[Setting]:
        return [setting for setting in SETTINGS if setting.name in self.fields]


SHARD_TLS = ("tls_cert", "tls_key", "tls_client_ca")
CALLER_TLS = ("shard_tls_ca", "shard_tls_cert", "shard_tls_key", "shard_tls_name")
HEALTH_SETTINGS = [setting for setting in SETTINGS if setting.name in CALLER_TLS]
# The first of each pair does nothing without the second.
TLS_NEEDS = (
    ("tls_cert", "tls_key"),
    ("tls_key", "tls_cert"),
    ("tls_client_ca", "tls_cert"),
    ("shard_tls_cert", "shard_tls_key"),
    ("shard_tls_key", "shard_tls_cert"),
    ("shard_tls_cert", "shard_tls_ca"),
    ("shard_tls_name", "shard_tls_ca"),
)
NO_CALLERS = ("listen", "batch_lease", "max_requests_per_caller", *SHARD_TLS)

COMMANDS = {
    "serve": Command(
        "Start shards and a router on this host, and supervise them",
        (ShardConfig, RouterConfig),
        chooses=("listen", "shard", "max_requests_per_caller", *SHARD_TLS, *CALLER_TLS),
    ),
    "shard": Command("Serve one copy of a model over gRPC", (ShardConfig,), chooses=("replicas",)),
    "check": Command(
        "Say whether a checkpoint will start with these settings, without loading it",
        (ShardConfig,),
        chooses=(
            "listen",
            "batch_lease",
            "node_rank",
            "master_addr",
            "master_port",
            "start_timeout",
            "compile_timeout",
            "step_timeout",
            "graceful_termination_timeout",
            "skip_self_check",
            "cache_dir",
            "max_requests_per_caller",
            *SHARD_TLS,
        ),
    ),
    "compile": Command("Fill the compile cache ahead of a deployment", (ShardConfig,), NO_CALLERS),
    "verify": Command(
        "Run the conformance checks on this host's devices, and print a report",
        (ShardConfig,),
        chooses=(*NO_CALLERS, "skip_self_check"),
    ),
    "router": Command("Serve HTTP in front of shards, which may start later", (RouterConfig,)),
}


def parse(argv: Sequence[str], environment: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the settings that were given."""
    flags = vars(_parser().parse_args(argv))
    if flags["command"] == "health":
        read = {s.name: _read(s, flags[s.name], environment) for s in HEALTH_SETTINGS}
        tls = {name: value for name, value in read.items() if value is not None}
        _check_tls(tls)
        return "health", {"shard": (flags["address"],), "live": flags["live"], **tls}
    command = COMMANDS[flags["command"]]
    for variable, harmless in UNSUPPORTED.items():
        flagged = flags[variable.lower()]
        if (flagged or environment.get(variable, "")).strip().lower() not in ("", *harmless):
            name = _flag(variable) if flagged else variable
            raise UsageError(f"{name} is set, but Shardline does not support it. Unset it.")
    if flags["command"] == "serve" and environment.get("SHARDLINE_TLS_CERT", "").strip():
        raise UsageError(
            "SHARDLINE_TLS_CERT is set, but `serve` has private sockets and plain HTTP. Unset it."
        )
    for flag, reason in IDLE_FLAGS.items():
        if flags[flag] is not None:
            log.info("%s has nothing to do: %s.", flag, reason)

    given: dict[str, Any] = {}
    if flags["command"] == "check":
        given["instance"] = flags["instance"]
        given["json"] = flags["json"]
        flags["model_id"] = flags["model_id"] if flags["model"] is None else [flags["model"]]
    for setting in command.settings:
        if (value := _read(setting, flags.get(setting.name), environment)) is not None:
            given[setting.name] = value
        elif command.fields[setting.name].default is MISSING:
            raise UsageError(f"Give {setting.flag}, or set {setting.variable_names[-1]}.")
    _check_lengths(given)
    _check_tls(given)
    _check_ranks(flags["command"], given)
    return flags["command"], given


def make_config(kind: type[ConfigT], given: Mapping[str, Any]) -> ConfigT:
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})


def _flag(variable: str) -> str:
    return "--" + variable.lower().replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardline", description="Serve a language model.")
    parser.add_argument("-V", "--version", action="version", version=version("shardline"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        sub = commands.add_parser(
            name, help=command.help, description=command.help, allow_abbrev=False
        )
        for variable in UNSUPPORTED:
            sub.add_argument(_flag(variable), help=argparse.SUPPRESS)
        for flag in IDLE_FLAGS:
            sub.add_argument(flag, dest=flag, nargs="?", const="", help=argparse.SUPPRESS)
        if name == "check":
            sub.add_argument("model", nargs="?", metavar="M", help="The same as --model-id")
            sub.add_argument("--instance", metavar="TYPE", help="Size it for this machine")
            sub.add_argument("--json", action="store_true", help="Print the result as JSON")
        for setting in (each for each in command.settings if each.has_flag):
            default = command.fields[setting.name].default
            shown = "" if default in (None, MISSING) else f"; default {str(default).lower()}"
            is_switch = setting.parse is values.boolean
            sub.add_argument(
                setting.flag,
                *setting.other_flags,
                action="append",
                nargs="?" if is_switch else None,
                const="true" if is_switch else None,
                metavar="true|false" if is_switch else "VALUE",
                help=f"{setting.help} [{', '.join(setting.variable_names)}{shown}]",
            )
    health = commands.add_parser("health", help="Exit with 0 if a shard is ready")
    health.add_argument("address", type=values.address, help="host:port or unix:///path")
    health.add_argument("--live", action="store_true", help="Ask only that it has not failed")
    for setting in HEALTH_SETTINGS:
        described = f"{setting.help} [{setting.variable_names[0]}]"
        health.add_argument(setting.flag, action="append", metavar="VALUE", help=described)
    return parser


def _read(setting: Setting, flagged: list[str] | None, environment: Mapping[str, str]) -> object:
    source, texts = setting.flag, flagged
    if texts is None:
        stated = {n: t for n in setting.variable_names if (t := environment.get(n, "").strip())}
        if not stated:
            return None
        if setting.has_flag and len(set(stated.values())) > 1:
            raise UsageError(f"{' and '.join(stated)} differ, but name one setting. Keep one.")
        source, text = next(iter(stated.items()))
        texts = [text]
    if setting.repeats:
        texts = [part for text in texts for part in text.split(",")]
    try:
        parsed = tuple(setting.parse(text.strip()) for text in texts)
    except ValueError as error:
        # Docker and Kubernetes put the container's name in HOSTNAME.
        if source == "HOSTNAME":
            return None
        # Kubernetes sets NAME_PORT to a URL for each Service in the namespace.
        if source.endswith("_PORT") and "://" in texts[0]:
            return None
        raise UsageError(f"{source} is {','.join(texts)!r}, but must be {error}.") from None
    return parsed if setting.repeats else parsed[-1]


def _check_lengths(given: Mapping[str, Any]) -> None:
    longest_input, total = given.get("max_input_tokens"), given.get("max_total_tokens")
    if longest_input and total and longest_input >= total:
        raise UsageError(
            f"--max-input-tokens ({longest_input}) must be less than --max-total-tokens ({total})."
        )
    if total and total > (capacity := given.get("max_batch_total_tokens", total)):
        raise UsageError(
            f"--max-total-tokens ({total}) must not exceed --max-batch-total-tokens ({capacity})."
        )


def _check_tls(given: Mapping[str, Any]) -> None:
    for name, needed in TLS_NEEDS:
        if name in given and needed not in given:
            raise UsageError(f"{_flag(name)} is set, so give {_flag(needed)} too.")
    for name in (each for each in (*SHARD_TLS, *CALLER_TLS) if each in given):
        try:
            if name.endswith("_key"):
                values.check_key(given[name], given[name.replace("_key", "_cert")])
            elif not name.endswith("_name"):
                values.check_certificates(given[name])
        except ValueError as error:
            # The value is left out, since it may be a key that was given in place of its path.
            raise UsageError(f"{_flag(name)} must be {error}.") from None


def _check_ranks(command: str, given: Mapping[str, Any]) -> None:
    nodes, node = given.get("num_nodes", 1), given.get("node_rank", 0)
    ranks, sharded = given.get("num_shard", nodes), given.get("sharded")
    if sharded is False and ranks > 1:
        raise UsageError(f"--sharded is false, but {ranks} ranks are asked for. Keep one.")
    if sharded and given.get("num_shard") == 1:
        raise UsageError("--sharded is true, which needs a --num-shard of 2 or more.")
    if ranks % nodes:
        raise UsageError(
            f"--num-shard ({ranks}) counts the ranks of all hosts, so it must be a multiple of "
            f"--num-nodes ({nodes})."
        )
    if node >= nodes:
        raise UsageError(f"--node-rank ({node}) must be less than --num-nodes ({nodes}).")
    if nodes == 1 and given.keys() & {"master_addr", "master_port"}:
        log.info("The master address has nothing to do: without --num-nodes, ranks use loopback.")
    if nodes > 1 and command != "check" and not {"master_addr", "node_rank"} <= given.keys():
        raise UsageError(f"--num-nodes is {nodes}, so give --node-rank and --master-addr too.")
    if nodes > 1 and given.get("replicas", 1) > 1:
        raise UsageError("A shard that spans hosts has them to itself. Leave out --replicas.")
