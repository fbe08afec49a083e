"""Counts the instructions in callgrind's output that are neither the device's nor the test's.

The file format is in the "Callgrind Format Specification" of Valgrind's manual.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

Function = tuple[str, str]  # object file, name

# softhca, libibverbs and its providers
DEVICE = re.compile(r"lib(softhca|ibverbs|mlx[45]|efa|mana|\w+-rdmav\d+)\.so")
TEST_PROGRAM = "openib_perftest"
DEEPEST_LIBRARY_CALL = 16


def wrapper(output: Path) -> list[str]:
    """Writes OUTPUT.RANK.N for the Nth part."""
    name = str(output).replace("%", "%%")
    return [
        "valgrind",
        "--quiet",
        "--tool=callgrind",
        "--fair-sched=yes",
        "--vgdb=no",
        "--collect-atstart=no",
        "--toggle-collect=counted_calls",
        "--dump-after=end_counted_part",
        "--compress-strings=no",
        "--compress-pos=no",
        f"--callgrind-out-file={name}.%q{{OMPI_COMM_WORLD_RANK}}",
    ]


@dataclass
class Profile:
    counts_driver: bool = False
    own: Counter[Function] = field(default_factory=Counter)
    calls: Counter[tuple[Function, Function]] = field(default_factory=Counter)  # inclusive

    def read(self, path: Path) -> None:
        library = callee_library = callee_name = ""
        function: Function = ("", "")
        in_call = False
        for line in path.read_text(errors="replace").splitlines():
            key, _, value = line.partition("=")
            if key == "ob":
                library = Path(value).name
            elif key == "fn":
                function = (library, value)
            elif key == "cob":
                callee_library = Path(value).name
            elif key == "cfn":
                callee_name = value
            elif key == "calls":
                in_call = True
            elif line[:1].isdigit():
                cost = sum(map(int, line.split()[1:2]))
                if in_call:
                    self.calls[function, (callee_library or library, callee_name)] += cost
                    in_call, callee_library = False, ""
                else:
                    self.own[function] += cost

    def is_device(self, function: Function) -> bool:
        return not self.counts_driver and bool(DEVICE.match(function[0]))

    def under_device(self) -> int:
        return sum(
            cost
            for (caller, callee), cost in self.calls.items()
            if self.is_device(callee) and not self.is_device(caller)
        )

    def total(self) -> int:
        test = sum(cost for (library, _), cost in self.own.items() if library == TEST_PROGRAM)
        return sum(self.own.values()) - self.under_device() - test

    def by_function(self) -> dict[Function, float]:
        """Shares `total` out. A function that the device calls too, such as memcpy, keeps the
        part of its own cost that its other callers account for."""
        called: Counter[Function] = Counter()
        for (_, callee), cost in self.calls.items():
            called[callee] += cost
        device = {f: 1.0 for f in (*self.own, *called) if self.is_device(f)}
        share = device
        for _ in range(DEEPEST_LIBRARY_CALL):
            inherited: dict[Function, float] = {}
            for (caller, callee), cost in self.calls.items():
                if cost and caller in share:
                    part = share[caller] * cost / called[callee]
                    inherited[callee] = inherited.get(callee, 0) + part
            share = {**inherited, **device}
        return {
            function: cost * (1 - share.get(function, 0))
            for function, cost in self.own.items()
            if function[0] != TEST_PROGRAM
        }

    def describe(self, title: str, messages: float) -> str:
        under_device = self.under_device() / messages
        lines = [
            f"{title}: {self.total() / messages:.0f} instructions per message"
            + ("" if self.counts_driver else f", without the device's {under_device:.0f}")
        ]
        for (library, name), cost in sorted(self.by_function().items(), key=lambda f: -f[1]):
            if cost / messages >= 0.5:
                lines.append(f"{cost / messages:8.1f}  {name[:100]}  [{library}]")
        return "\n".join(lines) + "\n\n"
