"""Shows that the simulation can fail: removes the protocol's guards one at a time, and expects each caught.

Run it after `make test`. Words on the command line pick the guards whose names hold them.
"""

# ruff: noqa: E501
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEEDS = 4000

# A guard's name, its file in core, its text, and what takes its place.
GUARDS = [
    ("a dead incarnation is fenced", "protocol/lighthouse", "join.incarnation < fence->second", "false"),
    ("a newer incarnation ends the older", "protocol/lighthouse", "old->second.incarnation < join.incarnation", "false"),
    ("a dead replica's samples return", "protocol/lighthouse", "pool_->give_back(std::exchange(replica.batches, {}))", "replica.batches.clear()"),
    ("a suspended replica's work is void", "protocol/lighthouse", "joined(replica.discarded, replica.batches), {kDiscard}", "joined(replica.discarded, replica.batches), {}"),
    ("a healer must hold the head", "protocol/lighthouse", "entry.second.ready->commit_id == commit_id", "(void(commit_id), true)"),
    ("a heal that was called off does not count", "protocol/lighthouse", " || ready.heal != replica.heal", ""),
    ("a lost job never starts over", "protocol/lighthouse_loss", "stopping_ || (!last_.initial() && origin_.empty())", "stopping_"),
    ("stale votes are fenced", "protocol/lighthouse_rounds", " || vote.epoch != epoch_ || vote.attempt != attempt_", ""),
    ("a doubled vote counts once", "protocol/lighthouse_rounds", " || rank.vote.attempt == attempt_", ""),
    ("every rank must vote", "protocol/lighthouse_rounds", "members.size() * ranks_", "members.size()"),
    ("a failed read is a vote against", "protocol/lighthouse_rounds", "if (vote.unreachable) return", "if (false) return"),
    ("weights are checked after an update", "protocol/lighthouse_rounds", "if (vote.contribution.changed)", "if (false)"),
    ("digests are compared", "protocol/lighthouse_rounds", "states_agree() && ", ""),
    ("the all-reduce's sum is checked", "protocol/lighthouse_rounds", "sums_hold() && ", ""),
    ("second computations are compared", "protocol/lighthouse_rounds", " && gradients_hold()", ""),
    ("a healer checks its donors' digests", "rank/follower", "if (has_digest(lock, stream, loaded_->digest))", "if (void(lock), void(stream), true)"),
    ("a healer checks its whole copy", "rank/follower", "expects_match_ = has_digest(lock, stream, loaded_->digest);", "(void)lock, (void)stream;"),
    ("a gradient must be finite", "protocol/lighthouse_rounds", "!vote.contribution.finite && !accept_not_finite(replica)", "false"),
    ("a successor takes a new term", "protocol/lighthouse_succession", "if (known) epoch_ =", "if (known) epoch_ = recency(*newest).first - 1; if (false) epoch_ ="),
    ("a successor waits for the members", "protocol/lighthouse_succession", "!absent.empty() && !(grace_over && members.size() > absent.size())", "false"),
    ("a successor adopts unlogged commits", "protocol/lighthouse_succession", "record.commit_id.round <= logged_", "true"),
    ("a successor reports an unlogged rollback", "protocol/lighthouse_succession", "rollback_point_.epoch > last_.epoch", "false"),
    ("another history is refused", "protocol/lighthouse_succession", " || !continues(replica, last_)", ""),
    ("a doubled commit is applied once", "protocol/voter", "record.commit_id.round <= announced_.commit_id.round", "false"),
    ("a healer that missed an update says so", "rank/follower", "parts_.client.send(Missed{});", ";"),
    ("the others wait for a heal that gains no ground", "protocol/lighthouse_heals", "if (lag == Lag::kNone || spec_", "if (true || spec_"),
    ("a copy is checked again after an update", "heal/healer", "set_stage(slice, std::min(slice.stage, Stage::kCopied));", ";"),
    ("a missed update spoils the copy", "rank/follower", "all.fetched ? healer_->updated_in_part() : healer_->missed_update();", ""),
    ("a fallback is backed up", "rank/follower", "if (backup) parts_.state.restore(*backup, stream);", ""),
    ("a new tensor is copied", "heal/healer", "blank ? Stage::kMissing : whole", "blank ? Stage::kVerified : whole"),
    ("work is void when the sum grows", "protocol/lighthouse_rounds", "if (replica.in_epoch()) discard(replica);", "running_ = false, unsettled_ = true;"),
    ("a healer's paths are probed first", "protocol/lighthouse", "if (!holds_state) probe_paths_of(replica);", ""),
    ("a lighthouse commits only under its lease", "protocol/lighthouse_succession", "if (options_.lease == Duration()) return true;", "return true;"),
    ("a snapshot with parity stays until the next has it", "snapshot/points", "if (guarded_) kept.insert(guarded_->serial);", ""),
    ("a snapshot counts only when all ranks have sealed it", "snapshot/points", "if (all.able) last_ =", "last_ ="),
    ("a snapshot beyond the log brings its commits", "protocol/lighthouse_snapshots", "std::move(unlogged));", "{});"),
    ("a snapshot's checksums are compared", "snapshot/part", "return processors.checksums(spans) == expected;", "return true;"),
]  # fmt: skip


def verdict(file, old, new, folder):
    """What the simulation says without the guard, or None if it sees nothing wrong."""
    source = (ROOT / f"core/{file}.cpp").read_text()
    if source.count(old) != 1:
        sys.exit(f"{file}.cpp no longer has `{old}` just once.")
    (folder / "mutant.cpp").write_text(source.replace(old, new))
    objects = (ROOT / "build/CMakeFiles/simulate.dir").rglob("*.o")
    compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-w", f"-I{ROOT}/core", "-o", folder / "simulate"]
    subprocess.run([*compiler, folder / "mutant.cpp", *objects, ROOT / "build/libviceroy_core.a"], check=True)
    for arguments in ([""], ["groups", "0", "200"], *([str(first), "200"] for first in range(0, SEEDS, 200))):
        run = subprocess.run([folder / "simulate", *arguments], capture_output=True, text=True, check=False)
        if run.returncode:
            return run.stdout.partition("\n")[0] or f"It crashed with status {run.returncode}."
    return None


def main():
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        # A build that is out of date would fail with any mutant.
        subprocess.run(["make", "--silent", "-C", ROOT, "build"], check=True)
        for name, *change in GUARDS:
            if all(word in name for word in sys.argv[1:]):
                said = verdict(*change, Path(folder))
                missed += said is None
                print(f"{name}: {said or 'NOT CAUGHT'}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
