"""From a command line and an environment to frozen configs. A flag beats its variable."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from shardline import values
from shardline.report import log_given, log_platform
from shardline.settings import ALIASES, IDLE_FLAGS, IDLE_VARIABLES, SETTINGS, UNSUPPORTED, Setting
from shardline.sources import UsageError as UsageError
from shardline.sources import read, variable
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig

log = logging.getLogger(__name__)

ConfigT = TypeVar("ConfigT", RouterConfig, ShardConfig)


@dataclass(frozen=True)
class Command:
    help: str
    configs: tuple[type[RouterConfig] | type[ShardConfig], ...]
    chooses: tuple[str, ...] = ()  # settings that the command decides for itself
    rehearses: bool = False  # it takes any command line of `serve`, and the model as an argument

    @property
    def fields(self) -> dict[str, Field[Any]]:
        own = (field for config in self.configs for field in fields(config))
        return {field.name: field for field in own if field.name not in self.chooses}

    @property
    def settings(self) -> list[Setting]:
        """Those that it reads. One that is not among its fields is only validated."""
        names = self.fields.keys() | (COMMANDS["serve"].fields.keys() if self.rehearses else ())
        return [setting for setting in SETTINGS if setting.name in names]


SHARD_TLS = ("tls_cert", "tls_key", "tls_client_ca")
CALLER_TLS = ("shard_tls_ca", "shard_tls_cert", "shard_tls_key", "shard_tls_name")
HEALTH_SETTINGS = [setting for setting in SETTINGS if setting.name in CALLER_TLS]
LOG_SETTINGS = [setting for setting in SETTINGS if setting.name in ("log_level", "json_output")]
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
            "otlp_endpoint",
            "otlp_service_name",
            *SHARD_TLS,
        ),
        rehearses=True,
    ),
    "compile": Command(
        "Fill the compile cache ahead of a deployment", (ShardConfig,), NO_CALLERS, rehearses=True
    ),
    "verify": Command(
        "Run the conformance checks on this host's devices, and print a report",
        (ShardConfig,),
        chooses=(*NO_CALLERS, "skip_self_check"),
        rehearses=True,
    ),
    "router": Command("Serve HTTP in front of shards, which may start later", (RouterConfig,)),
}


def parse(argv: Sequence[str], environment: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the settings that were given."""
    flags = _flags(argv)
    if flags["command"] == "health":
        tls = {
            s.name: r.value for s in HEALTH_SETTINGS if (r := read(s, flags[s.name], environment))
        }
        _check_tls(tls)
        return "health", {"shard": (flags["address"],), "live": flags["live"], **tls}
    command = COMMANDS[flags["command"]]
    if flags["env"]:
        log_platform()
    _refuse_unsupported(flags, environment)
    if flags["command"] == "serve" and environment.get("SHARDLINE_TLS_CERT", "").strip():
        raise UsageError(
            "SHARDLINE_TLS_CERT is set, but `serve` has private sockets and plain HTTP. Unset it."
        )
    if flags["command"] == "shard":
        _listen_as_tgi(flags, environment)
        environment = {**environment, "SHARD_UDS_PATH": ""}
    _note_idle(command, flags, environment)

    given: dict[str, Any] = {}
    if flags["command"] == "check":
        given["instance"] = flags["instance"]
        given["json"] = flags["json"]
    if command.rehearses and flags["model"] is not None:
        flags["model_id"] = [*flags["model_id"], ("the argument", flags["model"])]
    stated, own = {}, command.fields
    for setting in command.settings:
        if found := read(setting, flags.get(setting.name, []), environment):
            stated[setting.name], given[setting.name] = found, found.value
        elif setting.name in own and own[setting.name].default is MISSING:
            raise UsageError(f"Give {setting.flag}, or set {setting.variable_names[-1]}.")
    if given.get("sharded") is False and variable(environment, "HF_NUM_CORES"):
        del given["sharded"], stated["sharded"]  # on Neuron, TGI's one shard drives all the cores
    _check_lengths(given)
    _check_tls(given)
    _check_ranks(flags["command"], given)
    unused = {name: stated.pop(name) for name in list(stated) if name not in own}
    log_given(stated, own)
    if unused:
        sources = ", ".join(each.source for each in unused.values())
        log.info("Valid for `serve`, with nothing to do in `%s`: %s.", flags["command"], sources)
    given = {name: value for name, value in given.items() if name not in unused}
    return flags["command"], given


def log_settings(argv: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
    """How to log, which must be known before `parse` logs. A bad value is left for it to refuse."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    found = {}
    for setting in LOG_SETTINGS:
        _add_flag(parser, setting, "")
        with suppress(UsageError, argparse.ArgumentError):
            flagged = getattr(parser.parse_known_args(argv)[0], setting.name)
            if stated := read(setting, flagged, environment):
                found[setting.name] = stated.value
    return found


def make_config(kind: type[ConfigT], given: Mapping[str, Any]) -> ConfigT:
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})


def _flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _flags(argv: Sequence[str]) -> dict[str, Any]:
    parser = _parser()
    flags, unknown = parser.parse_known_args(argv)
    if unknown:  # what follows a misspelt flag may be a secret
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        parser.error(f"unrecognized arguments: {' '.join(names or unknown)}")
    return vars(flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardline", description="Serve a language model.")
    parser.add_argument("-V", "--version", action="version", version=version("shardline"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        sub = commands.add_parser(
            name, help=command.help, description=command.help, allow_abbrev=False
        )
        sub.add_argument("-V", "--version", action="version", version=version("shardline"))
        sub.add_argument("-e", "--env", action="store_true", help="Log the platform, and go on")
        for flag in sorted({*IDLE_FLAGS, *map(_flag, UNSUPPORTED)}):
            if _name(flag) not in command.fields:
                sub.add_argument(flag, dest=flag, nargs="?", const="", help=argparse.SUPPRESS)
        if command.rehearses:
            sub.add_argument("model", nargs="?", metavar="M", help="The same as --model-id")
            sub.epilog = "The other flags of `serve` are accepted too, and their values checked."
        if name == "check":
            sub.add_argument("--instance", metavar="TYPE", help="Size it for this machine")
            sub.add_argument("--json", action="store_true", help="Print the result as JSON")
        for setting in (each for each in command.settings if each.has_flag):
            if setting.name not in command.fields:
                _add_flag(sub, setting, argparse.SUPPRESS)
                continue
            default = command.fields[setting.name].default
            shown = "" if default in (None, MISSING) else f"; default {str(default).lower()}"
            aliases = (alias.variable for alias in ALIASES if alias.name == setting.name)
            variables = ", ".join((*setting.variable_names, *aliases))
            _add_flag(sub, setting, f"{setting.help} [{variables}{shown}]")
    health = commands.add_parser("health", help="Exit with 0 if a shard is ready")
    health.add_argument("address", type=values.address, help="host:port or unix:///path")
    health.add_argument("--live", action="store_true", help="Ask only that it has not failed")
    for setting in HEALTH_SETTINGS:
        _add_flag(health, setting, f"{setting.help} [{setting.variable_names[0]}]")
    return parser


class _Record(argparse.Action):
    """Keeps each use of a flag, with its spelling."""

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), (flag, text)])


def _add_flag(parser: argparse.ArgumentParser, setting: Setting, described: str) -> None:
    is_switch = setting.parse is values.boolean
    parser.add_argument(
        setting.flag,
        *setting.other_flags,
        action=_Record,
        default=[],
        nargs="?" if is_switch else None,
        const="true" if is_switch else None,
        metavar="true|false" if is_switch else "VALUE",
        help=described,
    )


def _refuse_unsupported(flags: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    for name, harmless in UNSUPPORTED.items():
        flagged = flags[_flag(name)]
        text = variable(environment, name) if flagged is None else flagged or "true"
        if text.lower() not in ("", *harmless):
            source = name if flagged is None else _flag(name)
            raise UsageError(f"{source} is set, but Shardline does not support it. Unset it.")


def _note_idle(command: Command, flags: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    for flag, reason in IDLE_FLAGS.items():
        if _name(flag) in command.fields:
            continue
        if flags[flag] is not None:
            log.info("%s has nothing to do: %s.", flag, reason)
        elif variable(environment, name := _name(flag).upper()):
            log.info("%s has nothing to do: %s.", name, reason)
    for name, reason in IDLE_VARIABLES.items():
        if variable(environment, name):
            log.info("%s has nothing to do: %s.", name, reason)


def _listen_as_tgi(flags: dict[str, Any], environment: Mapping[str, str]) -> None:
    """Turn --shard-uds-path into --listen. TGI's router dials that path with -0 appended."""
    source = "--shard-uds-path"
    path, flags[source] = flags[source], None
    if path is None:
        source = "SHARD_UDS_PATH"
        path = variable(environment, source)
        if not path or flags["listen"] or variable(environment, "SHARDLINE_LISTEN"):
            return
    elif flags["listen"] or not path.strip():
        raise UsageError(f"Give either {source} with a path, or --listen.")
    flags["listen"] = [(source, f"unix://{Path(path.strip() + '-0').absolute()}")]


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
