"""Checks paceline's CUDA and NCCL path on one GPU, with no network, and writes what it found to one JSON file."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEADLINE_SECONDS = {
    "kernels": 40,
    "two_ranks": 85,
    "step_time": 65,
    "two_hosts": 55,
    "wire_time": 40,
    "recipe": 60,
    "trainer": 80,
    "other_tests": 105,
}
"""For each function of `parts.py`. Together they stay under nine minutes."""
PACKAGES = ("torch", "torchvision", "triton", "transformers", "accelerate", "pyzmq", "simplejpeg", "scikit-learn")

_REHEARSAL_SLOWDOWN = 4  # A machine without a GPU may also have few cores, and other work.
_SHOWN_CHARACTERS = 6000


def run_part(command, seconds, variables):
    """The command is given one more argument, a file for its facts. Its processes all end with it."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        facts, start = Path(folder, "facts.json"), time.monotonic()
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen([*command, facts], cwd=ROOT, env=variables, start_new_session=True, **streams)
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        result = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
        result["facts"] = json.loads(facts.read_text()) if facts.exists() else {}
        log.seek(0)
        return result if outcome == "passed" else result | {"output": log.read()[-_SHOWN_CHARACTERS:]}


def find_version(package):
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return "missing"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of {', '.join(DEADLINE_SECONDS)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--rehearse", action="store_true", help="run on CPUs, with stand-ins for streams and NCCL")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - DEADLINE_SECONDS.keys():
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(DEADLINE_SECONDS)}.")
    search_path = filter(None, [str(ROOT / "src"), str(ROOT), os.getenv("PYTHONPATH")])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    if arguments.rehearse:
        variables |= {"GPU_CHECK_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": ""}
    versions = {"python": platform.python_version(), **{package: find_version(package) for package in PACKAGES}}
    results = {"rehearsal": arguments.rehearse, "versions": versions, "parts": {}}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or DEADLINE_SECONDS:
        seconds = DEADLINE_SECONDS[name] * (_REHEARSAL_SLOWDOWN if arguments.rehearse else 1)
        result = run_part([sys.executable, "-m", "tests.gpu_check.parts", name], seconds, variables)
        results["parts"][name] = result
        arguments.out.write_text(json.dumps(results, indent=2) + "\n")  # after each part, in case the machine goes
        last_line = result.get("output", "").strip().rpartition("\n")[2]
        print(f"{name:12} {result['outcome']:10} {result['seconds']:5.0f} s  {last_line}", flush=True)
    print(f"The results are in {arguments.out}")
    return any(result["outcome"] != "passed" for result in results["parts"].values())


if __name__ == "__main__":
    sys.exit(main())
