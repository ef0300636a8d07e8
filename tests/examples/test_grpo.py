"""examples/grpo.py, run and killed from outside."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runs import all_end, descendants_of, kill

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/grpo.py"


class Script:
    """The test's own time limit ends a read that gets no line."""

    def __init__(self, *flags):
        self.output = ""
        self.process = subprocess.Popen(
            [sys.executable, EXAMPLE, *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def wait_for(self, pattern):
        for line in self.process.stdout:
            self.output += line
            if match := re.search(pattern, line):
                return match
        pytest.fail(f"no line has {pattern}\n{self.output}")

    def pid(self, who):
        while not (pids := re.findall(rf"{who} has pid (\d+)", self.output)):
            self.wait_for("has pid")
        return int(pids[-1])

    def finish(self, status=0):
        self.output += self.process.stdout.read()
        assert self.process.wait() == status, self.output

    def rewards(self, pattern):
        return {int(step): float(value) for step, value in re.findall(pattern, self.output, re.MULTILINE)}

    def trained(self):
        return self.rewards(r"^step (\d+): reward ([\d.]+)")

    def held_out(self):
        return self.rewards(r"after step (\d+): reward ([\d.]+)")


@pytest.fixture
def grpo():
    scripts = []

    def start(*flags):
        scripts.append(Script(*flags))
        return scripts[-1]

    yield start
    for script in scripts:
        script.process.kill()
        script.process.wait()
        script.process.stdout.close()


def kill_and_see_it_back(script, role, rank):
    kill(script.pid(f"{role} {rank}"))
    script.wait_for(f"{role} {rank} has pid")
    if role == "learner":
        script.wait_for(f"learner {rank} joins")
    if role == "generator":  # The next reports may still count what the dead one had made.
        step = int(script.wait_for(r"^step (\d+)")[1])
        while int(script.wait_for(r"^step (\d+).*generators \[0, 1\]")[1]) < step + 10:
            pass


def test_it_goes_on_when_a_generator_and_each_learner_are_killed(grpo):
    script = grpo("--steps", 10**6, "--problems", 2, "--report-every", 10)
    script.wait_for(r"learners \[0, 1\]")
    for role, rank in [("learner", 0), ("generator", 1), ("learner", 1)]:
        kill_and_see_it_back(script, role, rank)
    step = int(script.wait_for(r"^step (\d+)")[1])
    while int(script.wait_for(r"after step (\d+)")[1]) < step:
        pass
    with all_end(descendants_of(script.process.pid)):
        script.process.send_signal(signal.SIGINT)
        script.finish(130)
    assert list(script.trained()) == list(range(10, max(script.trained()) + 1, 10))


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_the_reward_rises_through_a_kill_of_every_kind_of_process(grpo, tmp_path):
    script = grpo("--report-every", 10, "--save", tmp_path / "policy.pt")
    script.wait_for(r"learners \[0, 1\]")
    for role, rank in [("generator", 0), ("learner", 0), ("scorer", 0), ("learner", 1), ("evaluator", 0)]:
        script.wait_for("^step")
        kill_and_see_it_back(script, role, rank)
    script.finish()
    trained, held_out = script.trained(), script.held_out()
    assert re.findall(r"learners \[.*\]", script.output)[-1] == "learners [0, 1]"
    assert trained[10] < 0.25, script.output
    assert min(trained[400], held_out[400]) > 0.7, script.output

    example = runpy.run_path(str(EXAMPLE))
    policy, (problems, others) = example["Policy"]("tiny"), example["split_problems"]()
    policy.model.load_state_dict(torch.load(tmp_path / "policy.pt"))
    answers = policy.answer(problems, greedy=True)[0]
    right = answers == torch.tensor([sorted(map(int, problem)) for problem in problems])
    assert right.float().mean().item() == pytest.approx(held_out[400], abs=0.005)
    assert not {*problems} & {*others}


@pytest.mark.heavy
def test_a_frozen_learner_is_left_out_and_comes_back(grpo):
    script = grpo("--steps", 10**6, "--problems", 2, "--report-every", 10)
    script.wait_for(r"learners \[0, 1\]")
    os.kill(pid := script.pid("learner 0"), signal.SIGSTOP)
    script.wait_for(r"learners \[1\]")
    step = int(script.wait_for(r"^step (\d+)")[1])
    assert int(script.wait_for(r"^step (\d+)")[1]) == step + 10
    os.kill(pid, signal.SIGCONT)
    script.wait_for(r"learners \[0, 1\]")


@pytest.mark.heavy
def test_it_says_why_it_cannot_go_on(grpo, tmp_path):
    script = grpo("--steps", 10**6, "--learners", 1)
    script.wait_for(r"learners \[0\]")
    kill(script.pid("learner 0"))
    script.finish(1)
    assert "every learner that held the weights is gone" in script.output
    for flags, status, cause in [
        (["--problems", 3], 2, "a multiple of --learners"),
        (["--steps", 0], 2, "a whole number from 1"),
        (["--save", tmp_path / "missing/policy.pt"], 2, "cannot write"),
        (["--model", tmp_path], 1, "tokenizer|config.json"),
    ]:
        script = grpo(*flags)
        script.finish(status)
        assert re.search(cause, script.output)


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_smollm2_learns_through_a_learners_death(grpo):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    script = grpo("--model", model, "--steps", 12, "--problems", 4, "--generators", 1, "--report-every", 12)
    script.wait_for(r"learners \[0, 1\]")
    kill_and_see_it_back(script, "learner", 0)
    script.finish()
    assert script.held_out()[12] > script.held_out()[0], script.output


@pytest.mark.heavy
def test_weights_are_never_half_updated():
    race = [sys.executable, Path(__file__).with_name("grpo_race.py")]
    environment = os.environ | {"PYTHONPATH": str(EXAMPLE.parent)}
    done = subprocess.run(race, env=environment, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout == "whole after 3 deaths\n"
