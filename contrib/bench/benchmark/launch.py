"""Runs commands and MPI jobs on the device, each with a deadline and a log."""

import json
import os
import shlex
import socket
import subprocess
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from .lockstep import take_turns
from .results import OTHER_OSC, OURS, Figures, RunFailed, Turns
from .transports import NAMES, Transport

TIMED_OUT = (124, 137, -9)  # timeout(1), after SIGTERM and after SIGKILL
PARAMETERS = ("bytes", "depth", "threads", "ranks", "blocks", "part")
GUEST_DEVICES = ("rxe", "siw")
PRELOADS = {"softhca": "libsofthca.so", "connectx": "libsofthca_connectx.so"}
AS_SOFTHCA_ROOT = Path(__file__).resolve().parents[2] / "lib" / "as-softhca-root"
CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Rig:
    device: str
    device_env: dict[str, str]  # what a process needs to see the device
    prefix: Path
    logs: Path
    patience: float  # seconds for a short job

    def with_profile(self, name: str, text: str) -> "Rig":
        """The same on softhca with that profile."""
        profile = self.logs / f"{name}.ini"
        profile.write_text(text)
        return replace(self, device_env={**self.device_env, "SOFTHCA_PROFILE": str(profile)})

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

    def mpirun(
        self, transport: Transport, ranks: int = 2, threads: int = 1, *, profiled: bool = False
    ) -> list[str]:
        command = [*transport.launcher, "-n", str(ranks), "--oversubscribe"]
        if self.device in PRELOADS:
            command.insert(0, str(AS_SOFTHCA_ROOT))
        # The kernel's software devices need a processor too, and would wait a tick for it.
        kernel_threads = self.device in GUEST_DEVICES
        crowded = ranks * threads + kernel_threads > len(CORES)
        # Threads that must share cores keep their rank's, or the figure depends on where they fall.
        if ranks + kernel_threads > len(CORES) or (threads > 1 and not crowded) or profiled:
            command += ["--bind-to", "none"]
        mca = {"mpi_yield_when_idle": str(int(crowded and not profiled)), **transport.mca}
        if ranks > len(CORES):
            # A starved mpirun can see a rank exit before it hears that the rank has finalized.
            mca["orte_allowed_exit_without_sync"] = "1"
        for name, value in mca.items():
            command += ["--mca", name, value]
        for name, value in {**self.device_env, **transport.env}.items():
            command += ["-x", f"{name}={value}"]
        if threads > 1 and crowded:
            # A woken thread that displaces its waker spins in Open MPI for a whole time slice.
            command += ["chrt", "--batch", "0"]
        return command

    def perftest(
        self,
        transport: Transport,
        job: str,
        arguments: Sequence[str],
        *,
        ranks: int = 2,
        wrapper: Sequence[str] = (),
        weight: float = 1,
    ) -> Figures:
        command = self.mpirun(transport, ranks, profiled=bool(wrapper))
        command += [*wrapper, str(transport.perftest), "--json", *arguments]
        log = self.logs / f"{job}.{transport.name}.log"
        return read_figures(transport, finish(self.start(command, log, weight), log), log)

    def timed_perftest(
        self, transport: Transport, job: str, arguments: Sequence[str], threads: int, weight: float
    ) -> Turns:
        command = [str(transport.perftest), "--json", *arguments, "--lockstep"]
        output = yield from self.in_turns(
            transport, job, lambda turns: [*command, turns], threads, weight
        )
        return read_figures(transport, output, self.logs / f"{job}.{transport.name}.log")

    def in_turns(
        self,
        transport: Transport,
        job: str,
        program: Callable[[str], Sequence[str]],
        threads: int,
        weight: float,
    ) -> Generator[None, None, list[str]]:
        """`program` makes the command from the socket that gives the turns. Returns its output."""
        log = self.logs / f"{job}.{transport.name}.log"
        with TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/turns")
            listener.listen()
            command = [*self.mpirun(transport, threads=threads), *program(listener.getsockname())]
            # Its clock also runs during the turns of its rivals.
            process = self.start(command, log, weight * len(NAMES))
            try:
                yield from take_turns(process, listener, 2, self.patience * weight)
                return finish(process, log)
            except TimeoutError:
                raise RunFailed(f"hung; see {log}") from None
            finally:
                process.terminate()
                process.wait()


def read_figures(transport: Transport, output: Sequence[str], log: Path) -> Figures:
    reports = [line[line.find("{") :] for line in output if '{"engine_loaded"' in line]
    if not reports:
        raise RunFailed(f"printed no figures; see {log}")
    report, _ = json.JSONDecoder().raw_decode(reports[0])
    if report["engine_loaded"] != (transport.name in (*OURS, *OTHER_OSC)):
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
