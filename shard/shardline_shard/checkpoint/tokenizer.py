"""Read a checkpoint's tokenizer, end tokens and chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import filter as matching
from typing import Any

import jinja2
import msgspec
from tokenizers import AddedToken, Tokenizer

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.fields import convert, stated
from shardline_shard.checkpoint.folder import Folder, user_path
from shardline_shard.checkpoint.generation import read_defaults
from shardline_shard.checkpoint.library import one_line, quiet_transformers
from shardline_shard.checkpoint.record import Record, blaming, some

SETTINGS_FILE = "tokenizer_config.json"
SETTINGS_FLAG = "--tokenizer-config-path"
TEMPLATE_FLAG = "--chat-template"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", SETTINGS_FILE)
SPECIAL_TOKEN_NAMES = [
    f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
]
VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.json", "*.tiktoken", "tekken.json")


class _Token(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    added_tokens_decoder: dict[int, _Token] = {}
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _AddedTokens(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int | None] | None = None


@dataclass(frozen=True)
class TextFormat:
    tokenizer: Tokenizer
    eos_ids: tuple[int, ...]
    special_tokens: dict[str, str]
    chat_template: str | None
    sampling_defaults: dict[str, float]


def read_text_format(
    folders: Sequence[Folder],
    model_config: Mapping[str, Any],
    trust_remote_code: bool,
    record: Record,
    settings_path: str | None = None,
    given_template: str | None = None,
) -> TextFormat:
    """Each part comes from the first of the folders that has it: an adapter's, then its base's.

    A file at `settings_path` comes before them for the template, and the tokens that it prints.
    """
    folder = next((f for f in folders if any(matching(f.names, p) for p in VOCABULARY_FILES)), None)
    if folder is None:
        raise Refusal(
            f"{folders[0]} has no tokenizer.json or tokenizer.model. Save the tokenizer into it, "
            "with tokenizer.save_pretrained."
        )
    raw = stated(folder.read_json("special_tokens_map.json")) | stated(
        folder.read_json(SETTINGS_FILE)
    )
    special_tokens = _special_tokens(raw, folder.path / SETTINGS_FILE)
    tokenizer = _read_tokenizer(folder, trust_remote_code, record)
    _add_listed_tokens(tokenizer, folder, record)
    # The settings name these as special, whatever the vocabulary says.
    plain = {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}
    known = [t for t in special_tokens.values() if tokenizer.token_to_id(t) is not None]
    tokenizer.add_special_tokens([token for token in known if token not in plain])

    eos_ids = _read_eos_ids(folders, model_config, tokenizer, special_tokens, record)
    if (last := tokenizer.encode("a").ids[-1:]) and last[0] in eos_ids:
        value = "it ends each raw prompt with an end token, so replies may ignore the prompt"
        record.note("warning", value, "the tokenizer's add_eos_token")

    template_files = [(each, name) for each in folders for name in TEMPLATE_FILES]
    if settings_path:
        with blaming(SETTINGS_FLAG):
            given_files, given_tokens = _read_given_settings(settings_path, record)
        template_files, special_tokens = given_files + template_files, special_tokens | given_tokens
    template: str | None
    if given_template:
        with blaming(TEMPLATE_FLAG):
            template = _read_given_template(given_template, record)
    else:
        template = _read_chat_template(template_files, record)
    return TextFormat(tokenizer, eos_ids, special_tokens, template, read_defaults(folders, record))


def own_text_parts(folder: Folder, text: TextFormat) -> list[str]:
    """What an adapter's folder has that differs from the text format in use."""
    parts = []
    template = _read_chat_template([(folder, name) for name in TEMPLATE_FILES], Record())
    if template not in (None, text.chat_template):
        parts.append("chat template")
    file = "tokenizer.json"
    added = convert(folder.read_json(file), _AddedTokens, folder.path / file).added_tokens
    if new := [t.content for t in added if text.tokenizer.token_to_id(t.content) != t.id]:
        parts.append(f"tokens ({some(new)})")
    return parts


def other_tokens(folder: Folder, model_config: Mapping[str, Any], text: TextFormat) -> list[str]:
    """The same for a whole model's folder, whose vocabulary and end tokens could differ too."""
    tokenizer, parts = text.tokenizer, own_text_parts(folder, text)
    if "tokenizer.json" in folder.names:
        vocabulary = _read_tokenizer(folder, False, Record()).get_vocab(with_added_tokens=False)
        parts += ["vocabulary"] * (vocabulary != tokenizer.get_vocab(with_added_tokens=False))
    special = _special_tokens(stated(folder.read_json(SETTINGS_FILE)), folder.path / SETTINGS_FILE)
    if new := {*_read_eos_ids([folder], model_config, tokenizer, special, Record())} - {
        *text.eos_ids
    }:
        parts.append(f"end tokens {sorted(new)}")
    return parts


def _special_tokens(raw: Mapping[str, Any], file: object) -> dict[str, str]:
    named = {name: raw[name] for name in SPECIAL_TOKEN_NAMES if raw.get(name)}
    return {
        name: token if isinstance(token, str) else token.content
        for name, token in convert(named, dict[str, str | _Token], file).items()
    }


def _read_given_settings(
    settings_path: str, record: Record
) -> tuple[list[tuple[Folder, str]], dict[str, str]]:
    """Where the file's template is, and its special tokens."""
    remedy = f'Give a file like {SETTINGS_FILE}: {{"chat_template": "..."}}.'
    if not (path := user_path(settings_path)).is_file():
        what = "is not a file" if path.exists() else "does not exist"
        raise Refusal(f"{path} {what}. {remedy}")
    if path.name.endswith(("jinja", ".jinja2", ".j2")):
        raise Refusal(f"{path} is a bare template, for {TEMPLATE_FLAG}. {remedy}")
    folder = Folder(path.parent)
    tokens = _special_tokens(folder.read_json(path.name), path)
    if not (tokens or _template_in(folder, path.name)):
        raise Refusal(f"{path} has neither a chat template nor special tokens. {remedy}")
    # transformers 5 saves the template beside the settings.
    files = [(folder, name) for name in (path.name, TEMPLATE_FILES[0])]
    if any(_template_in(*file) for file in files):
        record.note("tokenizer config", f"{path} gives the chat template", SETTINGS_FLAG)
    else:
        value = f"{path} has no chat template, so it gives only the tokens that the model's prints"
        record.note("warning", value, SETTINGS_FLAG)
    return files, tokens


def _read_tokenizer(folder: Folder, trust_remote_code: bool, record: Record) -> Tokenizer:
    is_ready = "tokenizer.json" in folder.names
    file = next(name for pattern in VOCABULARY_FILES for name in matching(folder.names, pattern))
    folder.open(file).close()  # for its clear words on pointers and broken links
    try:
        if is_ready:
            tokenizer = Tokenizer.from_str(folder.read_text(file))
        else:
            loader = quiet_transformers().AutoTokenizer
            converted = loader.from_pretrained(folder.path, trust_remote_code=trust_remote_code)
            tokenizer = Tokenizer.from_str(converted.backend_tokenizer.to_str())
    except Exception as error:  # the libraries raise nothing narrower
        raise Refusal(
            f"{folder.path / file} cannot be read as a tokenizer ({one_line(error)}). Save a fast "
            "tokenizer into the folder, with tokenizer.save_pretrained."
        ) from None
    count = tokenizer.get_vocab_size()
    record.note("tokenizer", f"{count} tokens" + ("" if is_ready else ", converted"), file)
    if tokenizer.truncation or tokenizer.padding:
        record.note("repair", "truncation or padding was left on, and is switched off", file)
        tokenizer.no_truncation()
        tokenizer.no_padding()
    return tokenizer


def _add_listed_tokens(tokenizer: Tokenizer, folder: Folder, record: Record) -> None:
    """A fine-tune's added tokens are sometimes only in the files beside the tokenizer."""
    old = convert(
        folder.read_json("added_tokens.json"), dict[str, int], folder.path / "added_tokens.json"
    )
    listed = {token_id: _Token(content, normalized=True) for content, token_id in old.items()}
    listed |= _settings(folder, SETTINGS_FILE).added_tokens_decoder
    added = []
    for token_id, token in sorted(listed.items()):
        if tokenizer.token_to_id(token.content) is not None:
            continue
        if token_id != tokenizer.get_vocab_size():
            raise Refusal(
                f"{folder} lists {token.content!r} as added token {token_id}, but its tokenizer "
                f"has no room for it there. Save the whole tokenizer again."
            )
        tokenizer.add_tokens([AddedToken(**msgspec.structs.asdict(token))])
        added.append(token.content)
    if added:
        record.note("repair", f"the tokenizer lacked the added tokens {some(added)}", SETTINGS_FILE)


def _read_eos_ids(
    folders: Sequence[Folder],
    model_config: Mapping[str, Any],
    tokenizer: Tokenizer,
    special_tokens: Mapping[str, str],
    record: Record,
) -> tuple[int, ...]:
    """Every id that any file names, since a fine-tune often updates only one of them."""
    files = [("config.json", model_config)]
    files += [("generation_config.json", f.read_json("generation_config.json")) for f in folders]
    if "eos_token" in special_tokens:
        files.append(
            (SETTINGS_FILE, {"eos_token_id": tokenizer.token_to_id(special_tokens["eos_token"])})
        )
    source_of: dict[int, str] = {}
    for name, content in files:
        ids = convert(content, _EndTokens, folders[0].path / name).eos_token_id
        for token_id in ids if isinstance(ids, list) else [ids]:
            if token_id is not None and 0 <= token_id < 2**32:
                source_of.setdefault(token_id, name)
    if source_of:
        spelled = [f"{i} {tokenizer.id_to_token(i)}" for i in sorted(source_of)]
        record.note("end tokens", some(spelled, 8), ", ".join(dict.fromkeys(source_of.values())))
    else:
        record.note(
            "warning", "there is no end token, so replies run to their length", "config.json"
        )
    return tuple(sorted(source_of))


def _read_chat_template(files: Sequence[tuple[Folder, str]], record: Record) -> str | None:
    for folder, name in files:
        if template := _template_in(folder, name):
            record.note("chat template", f"{len(template)} characters", name)
            _check_syntax(template, name, record)
            return template
    record.note("chat template", "none, so only raw prompts are served", SETTINGS_FILE)
    return None


def _read_given_template(given: str, record: Record) -> str:
    """The template itself, or its file."""
    if not re.search("{[{%]", given):
        if not (path := user_path(given)).is_file():
            raise Refusal(f"{path} is neither a file nor a Jinja template.")
        if path.suffix == ".json":
            raise Refusal(f"{path} is JSON. Give it as {SETTINGS_FLAG}.")
        if not (given := Folder(path.parent).read_text(path.name)).strip():
            raise Refusal(f"{path} is empty.")
    record.note("chat template", f"{len(given)} characters", TEMPLATE_FLAG)
    _check_syntax(given, TEMPLATE_FLAG, record)
    return given


def _template_in(folder: Folder, name: str) -> str | None:
    if name not in folder.names:
        return None
    if name.endswith("jinja"):
        return folder.read_text(name)
    found = _settings(folder, name).chat_template
    if isinstance(found, list):
        found = {each.name: each.template for each in found}
    return _joined(found) if isinstance(found, dict) else found


def _joined(templates: Mapping[str, str]) -> str | None:
    """Hermes keeps a second template for requests with tools. Each loses its last newline."""
    default, for_tools = templates.get("default"), templates.get("tool_use")
    if not (default and for_tools):
        return default
    default, for_tools = default.removesuffix("\n"), for_tools.removesuffix("\n")
    return "{% if tools +%}" + for_tools + "{%+ else +%}" + default + "{%+ endif %}"


def _check_syntax(template: str, file: str, record: Record) -> None:
    """Only a warning, since raw prompts do not need the template."""
    plain = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", template)  # transformers' own tag
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        record.note(
            "warning", f"chat will fail: line {error.lineno} of its template: {error}", file
        )


def _settings(folder: Folder, name: str) -> _Settings:
    return convert(stated(folder.read_json(name)), _Settings, folder.path / name)
