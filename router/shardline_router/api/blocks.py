"""A chat's reply as a series of blocks, which is how the Responses and Messages APIs give it."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from shardline_router.following import Generation
from shardline_router.generation import Event, Finish, Parts

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockWriter(Protocol):
    def open(self, block: Block) -> None: ...

    def add(self, block: Block, text: str) -> None: ...

    def close(self, block: Block, finish: Finish | None) -> None:
        """The last block is closed with the reply's `finish`."""


async def write_blocks(generation: Generation, writer: BlockWriter) -> Finish:
    """A reply that says nothing has one empty text."""
    blocks: list[Block] = []
    finishes: list[Finish] = []

    def add(kind: Kind, text: str, call_id: str | None = None, name: str | None = None) -> None:
        if call_id or not blocks or blocks[-1].kind != kind:
            if blocks:
                writer.close(blocks[-1], None)
            blocks.append(Block(len(blocks), kind, call_id, name))
            writer.open(blocks[-1])
        if text:
            blocks[-1].pieces.append(text)
            writer.add(blocks[-1], text)

    def on_event(_: int, event: Event) -> None:
        parts = event.parts or Parts(content=event.token.text if event.token else "")
        if parts.reasoning:
            add("reasoning", parts.reasoning)
        for call in (call for call in parts.calls if not call.id):  # the rest of an earlier one
            add("call", call.arguments)
        if parts.content or (event.finish and not (blocks or parts.calls)):
            add("text", parts.content)
        for call in (call for call in parts.calls if call.id):
            add("call", call.arguments, call.id, call.name)
        if event.finish:
            writer.close(blocks[-1], event.finish)
            finishes.append(event.finish)

    await generation.follow(on_event)
    return finishes[0]
