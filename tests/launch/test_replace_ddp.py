"""`paceline launch --replace-ddp` calls `paceline.replace_ddp` in each worker, before the script can use the class."""

import sys
import venv

import pytest

from tests.launch.runs import by_rank, finish

NO_EFFECT = "warning: --replace-ddp had no effect"


@pytest.mark.parametrize(
    "first", ["import importlib.util; importlib.util.find_spec('torch')", "from paceline import init, parallelize"]
)
@pytest.mark.slow
def test_the_class_is_replaced_once_and_with_the_options_however_torch_is_imported(user, first):
    script = f"""
{first}
from torch.nn.parallel import DistributedDataParallel as DDP
import paceline, torch
torch.distributed.init_process_group("gloo")
print([type(DDP(torch.nn.Linear(1, 1))) is paceline.DistributedDataParallel for _ in range(2)])
"""
    flags = ["--replace-ddp", "--compression", "Auto", "--update-in-backward"]
    flags += ["--compression-ratio", "32", "--uncompressed", "*bias", "--uncompressed", "*"]
    result = user.run("launch", "-n", 1, *flags, "python", "-c", script)
    assert by_rank(result.stdout) == {0: ["[True, True]"]}, result.stderr
    options = "compression='auto', update_in_backward=True, compression_ratio=32.0, uncompressed=('*', '*bias')"
    assert result.stderr.count(f"engine, with {options}.") == 1
    assert NO_EFFECT not in result.stderr
    assert "1 worker on localhost, with --replace-ddp, logs in" in result.stderr


@pytest.mark.parametrize(("builder", "warnings"), [("1", 0), ("none", 1)])
def test_the_launcher_says_once_if_no_rank_built_a_ddp_whatever_children_the_ranks_have(user, builder, warnings):
    script = f"""
import os, subprocess, sys
from paceline.runtime import sitehook
if os.environ["RANK"] == {builder!r}:
    sitehook.note_ddp_built()
subprocess.run([sys.executable, "-c", "pass"])
os.wait() if os.fork() else sys.exit()
assert "torch" not in sys.modules
"""
    result = user.run("launch", "-n", 2, "--replace-ddp", "python", "-c", script)
    assert (result.returncode, result.stderr.count(NO_EFFECT)) == (0, warnings), result.stderr


@pytest.mark.parametrize(
    ("wrapper", "message", "has_started"),
    [([], "does not have it. Install it there", False), (["env"], "needs the launcher's version of paceline", True)],
)
def test_a_python_without_paceline_is_an_error_that_no_script_can_swallow(user, wrapper, message, has_started):
    venv.create(user.folder / "bare", symlinks=True)
    (user.folder / "torch.py").touch()
    user.variables.pop("PYTHONPATH", None)
    script = "open('started', 'w')\ntry: import torch\nexcept Exception: pass"
    result = user.run("launch", "-n", 1, "--replace-ddp", *wrapper, "bare/bin/python", "-c", script)
    assert (result.returncode, result.stderr.count(message)) == (2, 1), result.stderr
    assert (user.folder / "started").exists() == has_started
    assert NO_EFFECT not in result.stderr


def test_a_process_that_only_imports_torch_loads_no_engine_and_no_compiler(user):
    script = "import sys, torch; print({'paceline.ddp', 'paceline.engine', 'torch._dynamo'} & set(sys.modules))"
    result = user.run("launch", "-n", 1, "--replace-ddp", "python", "-c", script)
    assert by_rank(result.stdout) == {0: ["{'paceline.ddp'}"]}, result.stderr


@pytest.mark.slow
def test_a_script_that_calls_replace_ddp_itself_hears_that_it_built_none(user):
    result = user.run("launch", "-n", 2, "python", "-c", "import paceline; paceline.replace_ddp()")
    assert result.stderr.count("replace_ddp had no effect") == 1, result.stderr


@pytest.mark.slow
def test_the_workers_of_spawn_inherit_the_replacement(user):
    (user.folder / "train.py").write_text("""
import paceline, torch
from torch.nn.parallel import DistributedDataParallel as DDP

def work(rank):
    paceline.init()
    DDP(torch.nn.Linear(1, 1))

if __name__ == "__main__":
    paceline.replace_ddp(max_grad_norm=2)
    torch.multiprocessing.spawn(work)
""")
    result = finish(user.start_program(sys.executable, "train.py"))
    assert "engine, with compression='none', max_grad_norm=2." in result.stderr
