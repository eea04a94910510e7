import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.runtime.process import main_frame
from tests.support.ranks import on_ranks

PROGRAM = """
import code, multiprocessing, sys
from paceline.runtime.process import at_exit, uncaught_exception

def work(ending):
    at_exit(lambda: print("crashed" if uncaught_exception() else "clean", flush=True), priority=0)
    exec(ending)

if __name__ == "__main__":
    method, ending = sys.argv[1:]
    if method == "main":
        work(ending)
    else:
        multiprocessing.get_context(method).Process(target=work, args=[ending]).start()
"""
ENDINGS = {
    "pass": "clean",
    "sys.exit(0)": "clean",
    "code.InteractiveInterpreter().runsource('1 / 0')": "clean",  # as a notebook survives an error
    "1 / 0": "crashed",
    "raise KeyboardInterrupt": "crashed",
}
AS_TORCH_SPAWN = "try: 1 / 0\nexcept Exception: sys.exit(1)"


def python(*arguments, typed=""):
    return subprocess.run([sys.executable, *arguments], input=typed, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize("method", ["main", "fork", "spawn"])
@pytest.mark.slow
def test_only_an_exception_that_ends_the_process_is_a_crash(tmp_path, method):
    (tmp_path / "program.py").write_text(PROGRAM)
    expected = ENDINGS | ({} if method == "main" else {AS_TORCH_SPAWN: "crashed"})
    assert {ending: python(tmp_path / "program.py", method, ending) for ending in expected} == expected


def test_an_error_at_the_prompt_is_not_a_crash(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert python("-i", tmp_path / "program.py", "main", "pass", typed="1 / 0\n") == "clean"


def look_while_collecting():
    # Like a thread that starts or ends, this needs the lock that listing the frames holds.
    gc.callbacks.append(lambda *_: sys._current_exceptions())
    kept = []
    for threshold in range(1, 8):
        gc.set_threshold(threshold)
        kept += [main_frame() for _ in range(50)]
    gc.callbacks.pop()
    still_enabled = gc.isenabled()
    gc.disable()
    return main_frame().f_code.co_name, still_enabled, gc.isenabled()


def test_looking_at_the_main_thread_neither_deadlocks_nor_changes_the_collector():
    assert on_ranks(1, look_while_collecting, seconds=60) == [("main_frame", True, False)]


def look_at_a_function_that_then_returns():
    def hold():
        held = set()
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: bool(main_frame())).result()
        return weakref.ref(held)

    gc.disable()
    return hold()() is None


def test_looking_keeps_no_variable_of_the_main_thread_alive():
    assert on_ranks(1, look_at_a_function_that_then_returns, seconds=60) == [True]
