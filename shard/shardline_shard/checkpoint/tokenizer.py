"""Read a checkpoint's tokenizer, end tokens and chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shardline_shard.checkpoint.files import read_json
from shardline_shard.errors import Refusal

SPECIAL_TOKEN_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass(frozen=True)
class TextFormat:
    tokenizer: Tokenizer
    eos_ids: tuple[int, ...]
    special_tokens: dict[str, str]
    chat_template: str | None


def read_text_format(folder: Path, model_config: Mapping[str, Any]) -> TextFormat:
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    special_tokens = _special_tokens(read_json(folder / "special_tokens_map.json") | settings)

    eos_ids: list[object] = []
    for config in (model_config, read_json(folder / "generation_config.json")):
        stated = config.get("eos_token_id")
        eos_ids += stated if isinstance(stated, list) else [stated]
    eos_ids.append(tokenizer.token_to_id(special_tokens.get("eos_token", "")))
    known = sorted({i for i in eos_ids if isinstance(i, int) and i >= 0})
    return TextFormat(tokenizer, tuple(known), special_tokens, _chat_template(folder, settings))


def _read_tokenizer(path: Path) -> Tokenizer:
    if not path.exists():
        raise Refusal(f"{path} is missing. Save the tokenizer into the model's folder.")
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise Refusal(f"{path} is not a valid tokenizer ({error}). Export it again.") from None
    # Training often leaves these switched on in the file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    stated = {f"{name}_token": settings.get(f"{name}_token") for name in SPECIAL_TOKEN_NAMES}
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in stated.items()
        if token
    }


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig")
    template = (read_json(folder / "chat_template.json") or settings).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template or None
