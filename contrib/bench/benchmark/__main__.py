"""Prepares, runs the jobs in rounds, and reports."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from . import parity, plots, tables
from .instructions import profile_paths
from .jobs import Job, Plan
from .launch import CORES, GUEST_DEVICES, PRELOADS, Rig
from .options import DEVICE_TITLES, SOURCE, Options, parse_options
from .results import OURS, Failure, Results, RunFailed
from .targets import judge_all
from .transports import TITLES, Conda, is_installed, make_transport

PACKAGES = {
    "instructions": ["valgrind"],
    "window-instructions": ["valgrind"],
    "latency": ["perftest", "gnuplot-nox"],
    "bandwidth": ["gnuplot-nox"],
}
GUEST_SECONDS = 4 * 3600  # each job has its own, much shorter deadline


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def prepare(*arguments: str) -> Path:
    command = [str(SOURCE / "contrib/bench/prepare"), *arguments]
    return Path(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout[:-1])


def prepare_conda() -> Conda | None:
    try:
        env = prepare("conda")
        return Conda(env, prepare("conda-perftest", str(env)) / "openib_perftest")
    except subprocess.CalledProcessError:
        return None


def run_in_guest(options: Options, prefix: Path) -> int:
    environment = [f"{name}={os.environ.get(name, '')}" for name in ("HOME", "XDG_CACHE_HOME")]
    return subprocess.call(
        [
            *(str(SOURCE / "contrib/guest/run"), "--device", options.device),
            *("--write", str(options.out), "--timeout", str(GUEST_SECONDS), "--"),
            *("env", *environment, f"PYTHONPATH={SOURCE / 'contrib/bench'}"),
            *(sys.executable, "-B", "-m", "benchmark", *sys.argv[1:]),
            *("--prefix", str(prefix), "--out", str(options.out)),
        ]
    )


def device_environment(device: str, prefix: Path) -> dict[str, str]:
    if not (library := PRELOADS.get(device)):
        return {}
    folder = prefix / "lib/openib"
    if not (folder / library).exists():
        sys.exit(f"contrib/bench/run: {folder} has no {library}")
    # By name, because LD_PRELOAD splits a path at spaces.
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_PRELOAD": library, "LD_LIBRARY_PATH": search}


def run_in_turns(jobs: Sequence[Job], results: Results) -> None:
    running = {job: job.run() for job in jobs}
    with ExitStack() as stack:
        for turns in running.values():
            stack.callback(turns.close)
        while running:
            for job, turns in list(running.items()):
                try:
                    next(turns)
                    continue
                except StopIteration as end:
                    results.add(job.transport, end.value)
                except RunFailed as error:
                    say(f"{job.name}, {TITLES[job.transport]}: {error}")
                    failure = Failure(job.transport, job.name, job.quantities, str(error))
                    results.failures.append(failure)
                del running[job]


def run_rounds(groups: Sequence[Sequence[Job]], rounds: int, results: Results) -> None:
    """A different rival goes first in each round. A job that has failed is not tried again."""
    for index in range(rounds):
        for group in groups:
            first = index % len(group)
            jobs = [
                job
                for job in (*group[first:], *group[:first])
                if index < (job.most_rounds or rounds)
                and not results.failed(job.transport, job.quantities[0])
            ]
            if jobs:
                say(f"round {index + 1}/{rounds}, {jobs[0].name}")
                run_in_turns(jobs, results)


def processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def report(options: Options, rig: Rig, results: Results) -> None:
    device = DEVICE_TITLES[options.device]
    machine = f"{len(CORES)} cores of {processor()}"
    judged = judge_all(results, counts_driver=options.device == "connectx")
    judged += parity.targets(results)
    targets = [target for target in judged if target.transport in options.transports]
    text = f"Measured on {device}, with {machine}. Rounds: {options.rounds}.\n\n"
    text += parity.render(results) + tables.render(results, targets)
    (options.out / "results.md").write_text(text)
    document = {
        "device": options.device,
        "machine": machine,
        "mca": options.mca,
        "figures": results.as_json(),
        "targets": [{**asdict(target), "verdict": target.verdict} for target in targets],
        "failures": [asdict(failure) for failure in results.failures],
    }
    (options.out / "results.json").write_text(json.dumps(document, indent=1) + "\n")
    for quantity in ("latency", "bandwidth"):
        plots.draw(results, quantity, device, options.out)
    for name in options.transports:
        if options.profile and results.median(name, ("instructions", 8)):
            print(*(path.read_text() for path in profile_paths(rig, name)), sep="", end="")
    print(f"{text}Results, plots and logs are in {options.out}")


def main() -> int:
    options = parse_options()
    in_guest = "GUEST_DEVICE" in os.environ
    packages = [name for each in options.measurements for name in PACKAGES.get(each, [])]
    if packages and not in_guest:
        prepare("packages", *packages)
    prefix = options.prefix or prepare("stage", str(options.build or prepare("configure")))
    conda = prepare_conda() if "conda-ucx" in options.transports else None
    wants_layouts = any(each in parity.MEASUREMENTS for each in options.measurements)
    layouts = prepare("layouts") / "layouts" if wants_layouts else None
    logs = options.out / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    if options.device in GUEST_DEVICES and not in_guest:
        return run_in_guest(options, prefix)

    say(f"Measuring {prefix} on {DEVICE_TITLES[options.device]}")
    results = Results()
    transports = []
    for name in options.transports:
        if not is_installed(name, prefix):
            results.failures.append(Failure(name, "all jobs", (), f"not installed in {prefix}"))
        elif name == "conda-ucx" and not conda:
            results.failures.append(Failure(name, "all jobs", (), "could not be set up"))
        else:
            transport = make_transport(name, prefix, conda, options.mca)
            transports.append(
                transport.on_connectx() if options.device == "connectx" else transport
            )
    device_env = device_environment(options.device, prefix)
    rig = Rig(options.device, device_env, prefix, logs, options.timeout)
    plan = Plan(rig, options.measurements, options.seconds, options.sizes, layouts)
    run_rounds(plan.jobs(transports), options.rounds, results)
    report(options, rig, results)
    # A peer's failure is a finding, and a missed target depends on the machine. Ours is an error.
    return int(any(failure.transport in OURS for failure in results.failures))


try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
except subprocess.CalledProcessError as failed_command:
    sys.exit(failed_command.returncode)  # it has said why
except OSError as os_error:
    sys.exit(f"contrib/bench/run: {os_error}")
