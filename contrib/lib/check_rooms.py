#!/usr/bin/env python3
"""Checks the walls between the engine's folders. Prints each breach, and fails if there is one.

Usage: check_rooms.py [SOURCE-TREE]
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ENGINE = "btl_openib"
PRODUCT = (ENGINE, "opal", "ompi", "contrib/tools")
# Who may include which headers of path/. All others go through api/.
DOORS = {
    "peers": {"events.h"},
    "api": {"worker.h", "detours.h"},
}
OPEN_HEADERS = {"transfer.h"}
# The classes of path/ that may be named elsewhere. Any other is a worker's internal.
PUBLIC_CLASSES = {"Worker", "Peer", "Detours", "ChannelControl", "WorkerControl", "ShortTransfers"}
# A link carries a reference to its channel, which is opaque to it.
OPAQUE = {f"{ENGINE}/link/link.h": {"Channel"}, f"{ENGINE}/link/link.cc": {"Channel"}}

Sources = dict[str, str]


def read_sources(root: Path) -> Sources:
    files = (file for top in PRODUCT for file in sorted((root / top).rglob("*")))
    return {str(f.relative_to(root)): f.read_text() for f in files if f.suffix in (".h", ".cc")}


def includes(text: str) -> list[str]:
    return re.findall(rf'^#include "({ENGINE}/[^"]+)"', text, re.MULTILINE)


def code(text: str) -> str:
    return re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", text)


def room(file: str) -> str:
    return file.split("/")[1] if file.startswith(f"{ENGINE}/") else ""


def wrong_includes(sources: Sources) -> Iterator[str]:
    for file, text in sources.items():
        allowed = DOORS.get(room(file), set()) | (set() if room(file) == "peers" else OPEN_HEADERS)
        for header in includes(text):
            if room(header) == "path" != room(file) and Path(header).name not in allowed:
                yield f"{file} includes {header}"
            if room(header) == "peers" and room(file) not in ("peers", "api"):
                yield f"{file} includes {header}"


def named_internals(sources: Sources) -> Iterator[str]:
    def classes(text: str) -> set[str]:
        return set(re.findall(r"^class (\w+)[^;\n]*\{", text, re.MULTILINE))

    inside = (classes(text) for file, text in sources.items() if room(file) == "path")
    outside = (classes(text) for file, text in sources.items() if room(file) != "path")
    internals = set().union(*inside) - PUBLIC_CLASSES - set().union(*outside)
    for file, text in sources.items():
        if room(file) == "path":
            continue
        banned = internals | (set() if room(file) == "api" else {"Worker"})
        names = set(re.findall(r"\w+", code(text))) & banned
        for name in sorted(names - OPAQUE.get(file, set())):
            yield f"{file} names {name}, which is internal to path/"


def cycles(sources: Sources) -> Iterator[str]:
    """A header and its .cc file are one module. Whole folders must form no cycle either."""
    modules: dict[str, set[str]] = defaultdict(set)
    folders: dict[str, set[str]] = defaultdict(set)
    for file, text in sources.items():
        module = file.rsplit(".", 1)[0]
        for header in includes(text) if room(file) else []:
            modules[module] |= {header.rsplit(".", 1)[0]} - {module}
            folders[room(file)] |= {room(header)} - {room(file)}
    for graph in (modules, folders):
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield "an include cycle: " + " -> ".join(reversed(error.args[1]))


def main() -> int:
    sources = read_sources(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
    breaches = [*wrong_includes(sources), *named_internals(sources), *cycles(sources)]
    print(*breaches, sep="\n", end="\n" if breaches else "")
    return 1 if breaches else 0


if __name__ == "__main__":
    sys.exit(main())
