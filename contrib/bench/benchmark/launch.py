"""Runs commands and MPI jobs on the device, each with a deadline and a log."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .results import OURS, Figures, RunFailed
from .transports import Transport

TIMED_OUT = (124, 137, -9)  # timeout(1), after SIGTERM and after SIGKILL
PARAMETERS = ("bytes", "depth", "threads", "ranks")
GUEST_DEVICES = ("rxe", "siw")
CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Rig:
    device: str
    device_env: dict[str, str]  # what a process needs to see the device
    prefix: Path
    logs: Path
    patience: float  # seconds for a short job

    def start(self, command: Sequence[str], log: Path, weight: float) -> "subprocess.Popen[bytes]":
        """Output goes to a file, which a process left behind cannot hold us up on."""
        log.write_text(f"$ {shlex.join(command)}\n")
        env = {**os.environ, "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        with log.open("ab") as output:
            return subprocess.Popen(
                ["timeout", "-k", "5", str(self.patience * weight), *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
            )

    def perftest(
        self,
        transport: Transport,
        job: str,
        arguments: Sequence[str],
        *,
        ranks: int = 2,
        threads: int = 1,
        wrapper: Sequence[str] = (),
        weight: float = 1,
    ) -> Figures:
        command = [*transport.launcher, "-n", str(ranks), "--oversubscribe"]
        # The kernel's software devices need a processor too, and would wait a tick for it.
        crowded = ranks * threads + (self.device in GUEST_DEVICES) > len(CORES)
        if crowded or threads > 1 or wrapper:
            command += ["--bind-to", "none"]
        mca = {"mpi_yield_when_idle": str(int(crowded and not wrapper)), **transport.mca}
        if ranks > len(CORES):
            # A starved mpirun can see a rank exit before it hears that the rank has finalized.
            mca["orte_allowed_exit_without_sync"] = "1"
        for name, value in mca.items():
            command += ["--mca", name, value]
        for name, value in {**self.device_env, **transport.env}.items():
            command += ["-x", f"{name}={value}"]
        command += [*wrapper, str(transport.perftest), "--json", *arguments]

        log = self.logs / f"{job}.{transport.name}.log"
        output = finish(self.start(command, log, weight), log)
        reports = [line[line.find("{") :] for line in output if '{"engine_loaded"' in line]
        if not reports:
            raise RunFailed(f"printed no figures; see {log}")
        report, _ = json.JSONDecoder().raw_decode(reports[0])
        if report["engine_loaded"] != (transport.name in OURS):
            raise RunFailed(f"Open MPI loaded the other component named openib; see {log}")
        return {
            (figure["name"], next(figure[p] for p in PARAMETERS if p in figure)): figure["value"]
            for figure in report["figures"]
        }


def finish(process: "subprocess.Popen[bytes]", log: Path) -> list[str]:
    """Waits for a command that `Rig.start` started, and returns its output."""
    try:
        status = process.wait()
    except KeyboardInterrupt:
        process.terminate()  # timeout(1) has left the terminal's process group
        process.wait()
        raise
    if status in TIMED_OUT:
        raise RunFailed(f"hung, or was killed; see {log}")
    if status != 0:
        raise RunFailed(f"ended with status {status}; see {log}")
    return log.read_text(errors="replace").splitlines()[1:]
