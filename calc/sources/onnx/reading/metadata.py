"""A node's metadata, read when first asked for: it is most of a dynamo export's bytes."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from onnx import NodeProto


class Metadata(Mapping[str, str]):
    def __init__(self, node: NodeProto) -> None:
        self._node = node

    @cached_property
    def _entries(self) -> dict[str, str]:
        return {str(each.key): str(each.value) for each in self._node.metadata_props}

    def __getitem__(self, key: str) -> str:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
