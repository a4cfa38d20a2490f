"""Reads the text of clang's `-ast-dump`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_NODE = re.compile(r"^(?P<indent>[| `]*)-(?P<kind>\w+)(?P<details>.*)", re.M)
_LOCATION = re.compile(r"([^\s<:]+):(\d+):\d+")
_TYPE = re.compile(r"'([^']*)'(?::'([^']*)')?")


@dataclass(frozen=True)
class Node:
    kind: str
    details: str
    line: int
    depth: int
    parent: "Node | None"

    @property
    def type(self) -> str:
        """With typedefs resolved."""
        found = _TYPE.search(self.details)
        return found[2] or found[1] if found else ""


def nodes_from(file: str, dump: str) -> Iterator[Node]:
    """Every node from the first mention of `file` on, parents first."""
    start = dump.rfind("\n", 0, dump.find(file))
    node, current_file, line = None, file, 0
    for found in _NODE.finditer(dump, start):
        # A location leaves out the file and the line while they stay the same.
        for place, number in _LOCATION.findall(found["details"]):
            current_file = current_file if place == "line" else place
            line = int(number) if current_file == file else line
        parent, depth = node, len(found["indent"])
        while parent and parent.depth >= depth:
            parent = parent.parent
        node = Node(found["kind"], found["details"], line, depth, parent)
        yield node
