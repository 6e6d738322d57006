"""Count a message's parts without parsing it, which for millions of them would stop everyone."""

from functools import cache

from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import DescriptorProto

VARINT, FIXED_64, LENGTH_FIRST, FIXED_32 = 0, 1, 2, 5


def has_more_fields(data: bytes, kind: Descriptor, most: int) -> bool:
    """Only the fields of messages that can hold a list of messages count.

    What is malformed is left for the parser to refuse.
    """
    waiting = [(0, len(data), kind)]
    try:
        while waiting:
            at, end, kind = waiting.pop()
            holders = _holders(kind)
            while at < end:
                if (most := most - 1) < 0:
                    return True
                tag, at = _varint(data, at)
                if tag & 7 == VARINT:
                    _, at = _varint(data, at)
                elif tag & 7 == LENGTH_FIRST:
                    length, at = _varint(data, at)
                    if inner := holders.get(tag >> 3):
                        waiting.append((at, at + length, inner))
                    at += length
                else:  # the fields of a group follow its tag
                    at += {FIXED_64: 8, FIXED_32: 4}.get(tag & 7, 0)
    except IndexError:
        pass
    return False


@cache
def holds_lists(kind: Descriptor) -> bool:
    """Whether it has a list of messages anywhere within it. No request's type is recursive."""
    kind.CopyToProto(declared := DescriptorProto())  # no field's own attribute is in every protobuf
    lists = {field.name for field in declared.field if field.label == field.LABEL_REPEATED}
    inner = ((field.name in lists, field.message_type) for field in kind.fields)
    return any(
        (is_list and not each.GetOptions().map_entry) or holds_lists(each)
        for is_list, each in inner
        if each
    )


@cache
def _holders(kind: Descriptor) -> dict[int, Descriptor]:
    inner = {field.number: field.message_type for field in kind.fields}
    return {number: each for number, each in inner.items() if each and holds_lists(each)}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        if data[(at := at + 1) - 1] < 128:
            return value, at
    raise IndexError
