// Copies a rank's state from its peers, in place, while they go on training.
//
// Pieces are read between two of the donors' updates, striped over all of them, and a heal may take many
// rounds: the caller applies each commit to what it holds so far, as the donors do. A piece counts once its
// checksum matches a donor's in the same round. Local pieces all come from one donor.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <set>

#include "quorum/protocol.h"
#include "quorum/state.h"

namespace viceroy::quorum {

class Healer {
 public:
  // `held` is the round whose state the caller has already. `rate` limits the bytes a second, unless zero.
  Healer(memory::Transport& transport, const std::vector<Piece>& pieces, std::optional<std::uint64_t> held,
         double rate);

  // Reads for a while, until a `wake` or the deadline at the latest. The caller's state must be at `round`.
  // Returns the round's snapshot when it arrives; the caller must load it before anything else.
  std::optional<std::string> advance(std::uint64_t round, const View& view, ReplicaId self,
                                     memory::Clock::time_point deadline);
  bool holds(std::uint64_t round) const { return unverified_ == 0 && snapshot_round_ == round; }
  // Stops all reads, so that the caller may update its state.
  void pause();
  // The caller has missed an update.
  void forget() { fall_back_to(Stage::kMissing); }
  // What it holds may be wrong. Only the pieces that differ from a donor's are copied.
  void doubt() { fall_back_to(Stage::kCopied); }

  std::vector<ReplicaId> donors() const { return {donors_used_.begin(), donors_used_.end()}; }
  std::uint64_t bytes() const { return bytes_; }

  // These two are for any thread. `progress` is the most chunks that it has ever held at once.
  void wake() { reader_->wake(); }
  std::uint64_t progress() const { return progress_; }

 private:
  enum class Stage : std::uint8_t { kMissing, kCopied, kVerified };
  struct Chunk {
    memory::Key key;
    std::uint64_t offset;
    memory::Span span;
  };
  struct Part {
    std::vector<Chunk> chunks;
    bool local = false;
    Stage stage = Stage::kMissing;
    std::size_t left = 0;  // Chunks short of the next stage.
    bool differs = false;
    int mismatches = 0;
  };
  struct Task {
    enum class Kind : std::uint8_t { kGreet, kSnapshot, kStamp, kCopy, kVerify } kind;
    Part* part = nullptr;
    const Chunk* chunk = nullptr;
  };
  // A peer is used once it has offered this round. One that is healing itself never does.
  struct Donor {
    Peer peer;
    SnapshotHeader header{};
    bool offers = false;
    bool near = false;  // Its GPU's memory is mapped here.
    std::size_t in_flight = 0;
    memory::Clock::time_point next_greeting;
  };
  struct Flight {
    Task task;
    Donor* donor;
  };

  void fall_back_to(Stage stage);
  void aim(std::uint64_t round, const View& view, ReplicaId self);
  void enqueue(Part& part);
  void post(Donor& donor, Task task);
  void post_reads(memory::Clock::time_point now);
  Donor* least_busy();
  // False if the reads in flight are of no more use.
  bool complete(const Flight& flight, const memory::Completion& completion);
  void finish_chunk(Part& part);

  const double rate_;
  memory::Clock::time_point next_copy_;
  std::vector<Part> parts_;
  std::size_t unverified_ = 0;
  std::optional<std::uint64_t> snapshot_round_;
  std::string local_donor_;  // Its address.
  std::set<ReplicaId> donors_used_;
  std::uint64_t bytes_ = 0;
  std::uint64_t chunks_held_ = 0;
  std::atomic<std::uint64_t> progress_ = 0;

  // For one round, epoch and, while local pieces are missing, local stamp.
  bool aimed_ = false;
  std::uint64_t round_ = 0;
  std::uint64_t epoch_ = 0;
  bool local_phase_ = false;
  memory::Stamp local_stamp_ = 0;
  bool awaiting_ = false;  // The snapshot or the local stamp.
  std::optional<memory::Clock::time_point> first_offer_;
  std::deque<Donor> donors_;
  std::deque<Task> tasks_;
  std::map<std::uint64_t, Flight> flights_;
  std::uint64_t serial_ = 0;
  std::string snapshot_;

  memory::Processors processors_;
  const std::unique_ptr<memory::Reader> reader_;
};

}  // namespace viceroy::quorum
