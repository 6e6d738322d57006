"""From a command line and an environment to frozen configs. A flag beats its variable."""

import argparse
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, TypeVar

from shardline import values
from shardline.commands import CALLER_TLS, COMMANDS, HEALTH_SETTINGS, SHARD_TLS, Command
from shardline.flags import add_flag, flag_of, name_of, read_flags
from shardline.report import log_given, log_platform
from shardline.settings import (
    HINTS,
    IDLE_FLAGS,
    IDLE_VARIABLES,
    SETTINGS,
    UNSUPPORTED,
)
from shardline.sources import UsageError as UsageError
from shardline.sources import read, variable
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig

log = logging.getLogger(__name__)

ConfigT = TypeVar("ConfigT", RouterConfig, ShardConfig)


OWN_FLAGS = ("instance", "json", "input_file", "output_file", "system")  # which are no settings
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


def parse(argv: Sequence[str], environment: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the settings that were given."""
    flags = read_flags(argv)
    if flags["command"] == "health":
        tls = {
            s.name: r.value for s in HEALTH_SETTINGS if (r := read(s, flags[s.name], environment))
        }
        _check_tls(tls)
        return "health", {"shard": (flags["address"],), "live": flags["live"], **tls}
    if flags["command"] == "bench":
        return "bench", flags
    if flags["command"] == "chat" and (remote := _remote_chat(flags)):
        return "chat", remote
    return flags["command"], _given(flags, environment)


def from_keywords(keywords: Mapping[str, object], environment: Mapping[str, str]) -> dict[str, Any]:
    """The settings of a private server, each named as one of its flags is."""
    flags, own = read_flags(["chat"]), COMMANDS["chat"].settings
    named = {name_of(f): s for s in own for f in (s.flag, *s.other_flags, *s.list_flags)}
    for key, value in keywords.items():
        if key not in named:
            hint = f": {HINTS[flag_of(key)]}" if flag_of(key) in HINTS else ""
            raise UsageError(f"There is no setting {key!r} here{hint}.")
        if isinstance(value, Mapping):
            value = [f"{name}={path}" for name, path in value.items()]
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if value is not None:
            flags[named[key].name] = [*flags.get(named[key].name, []), (key, text)]
    return _given(flags, environment)


def _remote_chat(flags: Mapping[str, Any]) -> dict[str, Any] | None:
    url, model = flags["url"], flags["model"]
    if not url and re.match("https?://", model or ""):
        try:
            url, model = values.url(model), None
        except ValueError as error:
            raise UsageError(f"The argument must be {error}.") from None
    if not url:
        return None
    if found := [
        flags[s.name][0][0] for s in SETTINGS if s.name != "model_id" and flags.get(s.name)
    ]:
        raise UsageError(f"{found[0]} cannot change a server that is running. Leave it out.")
    model = model or next((text for _, text in flags["model_id"]), None)
    return {"url": url, "model_id": model, "system": flags["system"]}


def _given(flags: dict[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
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

    given = {name: flags[name] for name in OWN_FLAGS if name in flags}
    if flags.get("model") is not None:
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
    return {name: value for name, value in given.items() if name not in unused}


def log_settings(argv: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
    """How to log, which must be known before `parse` logs. A bad value is left for it to refuse."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    found = {}
    for setting in LOG_SETTINGS:
        add_flag(parser, setting, "")
        with suppress(UsageError, argparse.ArgumentError):
            flagged = getattr(parser.parse_known_args(argv)[0], setting.name)
            if stated := read(setting, flagged, environment):
                found[setting.name] = stated.value
    return found


def make_config(kind: type[ConfigT], given: Mapping[str, Any]) -> ConfigT:
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})


def _refuse_unsupported(flags: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    for name, harmless in UNSUPPORTED.items():
        flagged = flags[flag_of(name)]
        text = variable(environment, name) if flagged is None else flagged or "true"
        if text.lower() not in ("", *harmless):
            source = name if flagged is None else flag_of(name)
            raise UsageError(f"{source} is set, but Shardline does not support it. Unset it.")


def _note_idle(command: Command, flags: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    for flag, reason in IDLE_FLAGS.items():
        if name_of(flag) in command.fields:
            continue
        if flags[flag] is not None:
            log.info("%s has nothing to do: %s.", flag, reason)
        elif variable(environment, name := name_of(flag).upper()):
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
            raise UsageError(f"{flag_of(name)} is set, so give {flag_of(needed)} too.")
    for name in (each for each in (*SHARD_TLS, *CALLER_TLS) if each in given):
        try:
            if name.endswith("_key"):
                values.check_key(given[name], given[name.replace("_key", "_cert")])
            elif not name.endswith("_name"):
                values.check_certificates(given[name])
        except ValueError as error:
            # The value is left out, since it may be a key that was given in place of its path.
            raise UsageError(f"{flag_of(name)} must be {error}.") from None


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
