"""The command line's grammar, and its help."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING
from importlib.metadata import version
from typing import Any

import msgspec

from shardline import values
from shardline.commands import COMMANDS, HEALTH_SETTINGS, Command
from shardline.settings import ALIASES, GROUPS, HINTS, IDLE_FLAGS, MOST_NEEDED, UNSUPPORTED, Setting
from shardline.sources import UsageError


def flag_of(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def name_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def read_flags(argv: Sequence[str]) -> dict[str, Any]:
    parser = _parser()
    flags, unknown = parser.parse_known_args(argv)
    if unknown:  # what follows a misspelt flag may be a secret
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        if hints := [f"{name} is vLLM's: {HINTS[name]}." for name in names if name in HINTS]:
            raise UsageError("\n".join(hints))
        parser.error(f"unrecognized arguments: {' '.join(names or unknown)}")
    return vars(flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardline", description="Serve a language model.")
    parser.add_argument("-V", "--version", action="version", version=version("shardline"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        sub = commands.add_parser(
            name,
            help=command.help,
            description=command.help,
            allow_abbrev=False,
            usage=f"shardline {name}{' M' * ('model_id' in command.fields)} [flags]",
        )
        sub.add_argument("-V", "--version", action="version", version=version("shardline"))
        sub.add_argument("-e", "--env", action="store_true", help="Log the platform, and go on")
        for flag in sorted({*IDLE_FLAGS, *map(flag_of, UNSUPPORTED)}):
            if name_of(flag) not in command.fields:
                sub.add_argument(flag, dest=flag, nargs="?", const="", help=argparse.SUPPRESS)
        if "model_id" in command.fields:
            sub.add_argument("model", nargs="?", metavar="M", help="The same as --model-id")
        if command.rehearses:
            sub.epilog = "The other flags of `serve` are accepted too, and their values checked."
        if name == "check":
            sub.add_argument("--instance", metavar="TYPE", help="Size it for this machine")
            sub.add_argument("--json", action="store_true", help="Print the result as JSON")
        if name == "batch":
            sub.add_argument("-i", "--input-file", required=True, metavar="FILE", help="Requests")
            sub.add_argument("-o", "--output-file", required=True, metavar="FILE", help="Results")
        if name == "chat":
            sub.add_argument("--url", type=values.url, help="A running server, whose model M names")
            sub.add_argument("--system", metavar="TEXT", help="A system message")
        _add_settings(sub, command)
    _add_bench(commands.add_parser("bench", help="Measure a running server", allow_abbrev=False))
    health = commands.add_parser("health", help="Exit with 0 if a shard is ready")
    health.add_argument("address", type=values.address, help="host:port or unix:///path")
    health.add_argument("--live", action="store_true", help="Ask only that it has not failed")
    for setting in HEALTH_SETTINGS:
        add_flag(health, setting, f"{setting.help} [{setting.variable_names[0]}]")
    return parser


def _add_settings(parser: argparse.ArgumentParser, command: Command) -> None:
    taken, own = {s.name: s for s in command.settings if s.has_flag}, command.fields
    names = {title: [setting.name for setting in group] for title, group in GROUPS.items()}
    for title, listed in ({"Most often needed": MOST_NEEDED} | names).items():
        group = parser.add_argument_group(title)
        for setting in (taken.pop(name) for name in listed if name in taken):
            if setting.name not in own:
                add_flag(group, setting, argparse.SUPPRESS)
                continue
            default = own[setting.name].default
            shown = "" if default in (None, (), MISSING) else f"; default {str(default).lower()}"
            aliases = (alias.variable for alias in ALIASES if alias.name == setting.name)
            variables = ", ".join((*setting.variable_names, *aliases))
            add_flag(group, setting, f"{setting.help} [{variables}{shown}]")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", type=values.url, help="Such as http://127.0.0.1:3000")
    parser.add_argument("--model", help="By default the first that the server lists")
    for flag, least, default, meaning in (
        ("--clients", 1, 16, "Each sends its next request when its last has ended"),
        ("--requests", 1, 64, "In all"),
        ("--prompt-tokens", 1, 128, "Of each prompt's own"),
        ("--shared-tokens", 0, 0, "Before those, and the same in every prompt"),
        ("--output-tokens", 1, 64, "Of each reply"),
    ):
        described, parse = f"{meaning} [default {default}]", values.count(least, 10**6)
        parser.add_argument(flag, type=parse, default=default, metavar="N", help=described)
    parser.add_argument("--json", action="store_true", help="Print the result as JSON")


class _Record(argparse.Action):
    """Keeps each use of a flag, with its spelling."""

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        if isinstance(text, list):
            text = ",".join(map(_named_path, text) if self.dest == "lora_adapters" else text)
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), (flag, text)])


def _named_path(text: str) -> str:
    """vLLM also takes an adapter as JSON."""
    if not text.startswith("{"):
        return text
    try:
        return "{name}={path}".format_map(msgspec.json.decode(text))
    except (ValueError, KeyError):
        raise UsageError('--lora-modules takes name=path, or {"name": ..., "path": ...}.') from None


def add_flag(parser: argparse._ActionsContainer, setting: Setting, described: str) -> None:
    is_switch = setting.parse is values.boolean
    shared: dict[str, Any] = {"action": _Record, "default": [], "dest": setting.name}
    if setting.flag not in setting.list_flags:
        parser.add_argument(
            setting.flag,
            *setting.other_flags,
            nargs="?" if is_switch else None,
            const="true" if is_switch else None,
            metavar="true|false" if is_switch else "VALUE",
            help=described,
            **shared,
        )
        described = described if described == argparse.SUPPRESS else f"The same as {setting.flag}"
    if setting.list_flags:
        parser.add_argument(
            *setting.list_flags, nargs="+", metavar="VALUE", help=described, **shared
        )
