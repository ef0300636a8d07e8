"""For the tests that run inside scripts/test-cluster.sh."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from runs import Run

AWKWARD = """it's "a b" $(touch pwned) `x` $$ %j #;"""
NODE = str(Path(__file__).parent / "clusters/node")
AS_USER = [NODE, "as-user"]
PRELUDE = """
import os, socket, sys
from viceroy.actor import *
from viceroy.job import *

class Where(Actor):
    @endpoint
    def run(self, code):
        return eval(code, {"os": os, "socket": socket})

def ask(hosts, code):
    procs = hosts.spawn_procs()
    answers = list(procs.spawn("where", Where).run.call(code).get().values())
    procs.stop().get()
    return answers
"""


def needs(kind):
    absent = os.environ.get("CLUSTER_KIND") != kind
    return [
        pytest.mark.heavy,
        pytest.mark.timeout(900),
        pytest.mark.skipif(absent, reason=f"run scripts/test-cluster.sh {kind}"),
    ]


def sh(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def viceroy(folder, *arguments, **options):
    return sh(*AS_USER, sys.executable, "-m", "viceroy", *arguments, cwd=folder, **options)


def script(folder, text, *before, **options):
    (folder / "script.py").write_text(PRELUDE + textwrap.dedent(text))
    return sh(*AS_USER, *before, sys.executable, "script.py", cwd=folder, **options)


# A model that costs little, at a rate that does not depend on --steps.
SMALL = """exact = true
global_batch = 6
micro_batch = 2
seq_len = 16
shape = {dim = 16, layers = 1, heads = 2, hidden_dim = 16}
schedule = {decay = "none", warmup_steps = 20}
"""
FOR_EVER = ["--steps", 10**7]


class Training(Run):
    """With --detach, the process that is followed is `viceroy attach`."""

    def __init__(self, folder, *flags, before=AS_USER, **options):
        options.setdefault("toml", None if "script" in options else SMALL)
        options.setdefault("patience", int(os.environ.get("PATIENCE", 400)))
        super().__init__(folder, *flags, before=before, **options)
        if "--detach" in flags:
            assert self.process.wait(120) == 0, self.output
            with self._output.open("a") as output:
                command = [*before, sys.executable, "-m", "viceroy", "attach", self.out]
                self.process = subprocess.Popen(command, stdout=output, stderr=output)

    @property
    def output(self):
        return super().output + "".join(path.read_text() for path in self.out.glob("job/*.log"))

    def wait_for_replicas(self, count):
        return self.wait_for("commit", lambda event: len(event["replicas"]) == count)

    def host(self, replica):
        return [
            e["host"] for e in self.all("proc_started") if e["role"] == "trainer" and e["replica"] == replica
        ][-1]

    def check_each_step_was_made_once(self):
        steps = [commit["step"] for commit in self.all("commit")]
        assert steps == list(range(1, len(steps) + 1))


def calm_digest(folder, steps, *flags):
    """Of the same training on one replica of this machine, with no fault."""
    calm = Training(folder, "--replicas", 1, "--steps", steps, *flags, out="calm", before=())
    calm.finish()
    return calm.all("run_finished")[0]["digests"]["0"]


def until(condition, seconds=120):
    """For what only a scheduler's query shows."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.25)
    return result


def users_processes():
    """Their command lines, on all nodes."""
    return sh("ps", "--no-headers", "-ww", "-o", "args", "-u", "tester", status=None).stdout


def lose_this_machine(run):
    """Kills at once all that the test cluster's user has on the login node, but for `viceroy attach`."""
    here = "--ns", os.getpid(), "--nslist", "net"
    victims = set(sh("pgrep", "--euid", "tester", *here).stdout.split()) - {str(run.process.pid)}
    for signal in ("-STOP", "-KILL"):
        sh("kill", signal, *victims, status=None)


def check_that_a_host_takes_over(run, home):
    """This machine is lost, the run goes on from another, and it is then stopped."""
    lose_this_machine(run)
    replaced = run.wait_for("manager_replaced")
    assert run.wait_for("proc_started", lambda event: event["role"] == "controller")["host"] != "login"
    run.wait_for("commit", lambda event: event["time"] > replaced["time"])
    assert viceroy(home, "stop", run.out).stdout.startswith("Stopped. The newest checkpoint")
    run.finish(130)
    run.check_each_step_was_made_once()
