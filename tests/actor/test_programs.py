"""Whole programs, started in the ways that people start them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# Without what conftest.py has put there, `monarch` cannot be imported.
PLAIN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
    "GLOO_SOCKET_IFNAME": "lo"
}


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=PLAIN,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("ping_pong", "table 0: ping wins after 1001 hits\ntable 1: ping wins after 1001 hits\n"),
        ("supervision_tree", "replacing rank 1, which died of signal 9\n[0, 1, 4, None, 16, 25]\n"),
        ("parameter_server", "weights: [1.0, -2.0, 3.0]\n"),
        ("torchrun_script", "3 ranks sum to 6\n"),
    ],
    ids=lambda text: text if "\n" not in text else "",
)
def test_examples(name, output):
    assert python(ROOT / "examples" / f"{name}.py").endswith(output)


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]], ids=["script", "module"])
def test_as_monarch_reaches_the_client_its_procs_and_their_children(tmp_path, target):
    (tmp_path / "library.py").write_text(
        """
import subprocess, sys
from monarch._src.actor.actor_mesh import Actor
from monarch.actor import endpoint
class Asker(Actor):
    @endpoint
    def ask(self):
        code = "import monarch.actor as a; print(a.__name__)"
        return subprocess.check_output([sys.executable, "-c", code], text=True)
"""
    )
    (tmp_path / "program.py").write_text(
        """
import sys, monarch.actor, library
asker = monarch.actor.this_host().spawn_procs().spawn("asker", library.Asker)
print(sys.argv[1:], asker.ask.call_one().get().strip())
try:
    import monarch.no_such_part
except ImportError as error:
    print(error)
"""
    )
    output = python("-m", "viceroy", "run", "--as-monarch", *target, "--flag", "-m", cwd=tmp_path)
    assert output == "['--flag', '-m'] viceroy.actor\nViceroy does not have monarch.no_such_part\n"


CELLS = [
    "from viceroy.actor import Actor, endpoint, this_host",
    "def invert(x): return 1 / x\n",
    "class Half(Actor):\n    @endpoint\n    def of(self, x): return invert(x)\n",
    "half = this_host().spawn_procs().spawn('half', Half)",
]


def test_the_repl():
    lines = [*CELLS, "half.of.call_one(2).get()"]
    assert python("-i", input="\n".join(lines) + "\n") == "0.5\n"


@pytest.mark.heavy
@pytest.mark.skipif(not importlib.util.find_spec("ipykernel"), reason="needs ipykernel")
def test_a_jupyter_kernel():
    from jupyter_client.manager import run_kernel

    def execute(cell):
        shown = []
        reply = kernel.execute_interactive(
            cell, timeout=60, output_hook=lambda m: shown.append(m["content"].get("text", ""))
        )
        return (
            reply["content"].get("evalue", reply["content"].get("ename"))
            or reply["content"].get("ename")
            or "".join(shown)
        )

    with run_kernel() as kernel:
        for cell in ["import viceroy; viceroy.configure(enable_log_forwarding=True)", *CELLS]:
            assert execute(cell) == ""
        assert execute("print(await half.of.call_one(2))") == "0.5\n"
        assert "return 1 / x" in execute("await half.of.call_one(0)")
        execute("class Talk(Actor):\n    @endpoint\n    def say(self): print('hello')")
        execute(
            "procs = this_host().spawn_procs(); await procs.logging_option(True, aggregate_window_sec=600)"
        )
        assert "hello" in execute("_ = await procs.spawn('talk', Talk).say.call()")
        assert execute("import time; half.of.broadcast(0); time.sleep(600)") == "KeyboardInterrupt"
        assert execute("print(await this_host().spawn_procs().spawn('half', Half).of.call_one(4))").endswith(
            "0.25\n"
        )


@pytest.mark.heavy
@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="needs mypy")
def test_types_follow_a_call(tmp_path):
    # Strict mode rejects an ignore that is not needed, so each one asserts an error.
    (tmp_path / "typed.py").write_text(
        """
from typing import assert_type
from viceroy.actor import Actor, Port, concurrent_endpoint, endpoint, this_host
class Typed(Actor):
    @endpoint
    async def length(self, text: str) -> int: return len(text)
    @concurrent_endpoint(explicit_response_port=True)
    async def later(self, port: Port[bytes], count: int) -> None: ...
mesh = this_host().spawn_procs({"n": 2}).spawn("typed", Typed)
assert_type(mesh.slice(n=0).length.call_one("x").get(), int)
assert_type(mesh.length.options(timeout=1).call_settled("x").get().values(), list[int | Exception])
assert_type(mesh.later.call(count=1).get().item(n=0), bytes)
mesh.length.call(5)  # type: ignore[arg-type]
mesh.missing.call()  # type: ignore[attr-defined]
"""
    )
    python("-m", "mypy", "--strict", "--follow-imports=silent", tmp_path / "typed.py", cwd=ROOT)
