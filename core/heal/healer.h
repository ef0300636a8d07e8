// Copies a rank's state from its peers, in place, while they go on training.
//
// The state is cut into slices: one range of a parameter, with the same range of its optimizer state. Each is
// read between two of the donors' updates, from any of them, and the caller applies each commit to what it
// holds so far. That keeps a slice current under an optimizer that works element by element, but nothing
// relies on it: the heal ends only when every slice matches a donor's checksum of one and the same version,
// or the caller has found that the whole matches that version's digests.
// Local pieces all come from one donor, and each slice of them is checked as it arrives.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <set>

#include "heal/prefaulter.h"
#include "heal/state.h"
#include "platform/platform.h"

namespace viceroy::ft {

class Healer {
 public:
  // What the caller's memory holds at first. Whatever may be right is compared by checksum before it is
  // copied. If a piece's first slice differs, the rest of it is copied without that.
  enum class Start : std::uint8_t { kBlank, kFrozenPieces, kAnyPiece, kWhole };
  struct Source {
    std::uint64_t state_version;  // The version under which the donors offer the state.
    const View& view;
    Duration timeout;  // For each read.
    // Set while no commit has shown that the view's newcomers agree with the rest. They are then no donors,
    // or two healers could pass a wrong state back and forth for ever.
    bool shun_newcomers = false;
  };

  // `version` is that of a whole state. `rate` limits the bytes a second, unless it is zero.
  Healer(Platform& platform, memory::Transport& transport, ReplicaId self, const std::vector<Piece>& pieces,
         Start start, std::uint64_t state_version = 0, double rate = 0);

  // Both read for a while, until a `wake` or the deadline at the latest. The first returns the version's
  // snapshot when it arrives. The second needs that to be loaded, and the caller's state to be of that
  // version.
  std::optional<std::string> read_snapshot(const Source& source, Time deadline);
  void read_state(const Source& source, Time deadline);
  bool has_snapshot(std::uint64_t state_version) const { return snapshot_version_ == state_version; }
  bool holds(std::uint64_t state_version) const {
    return verified_ == slices_.size() && has_snapshot(state_version);
  }
  // Whether nothing is left to do but to check the shared slices. A caller that can check the whole state
  // itself spares the donors that work with `take_as_checked`.
  bool has_copied(std::uint64_t state_version) const;
  void take_as_checked();
  // Stops all reads, so that the caller may update its state.
  void pause();

  // The state has other tensors now. With `blank`, some that are new hold nothing yet.
  void replace(const std::vector<Piece>& before, const std::vector<Piece>& pieces, bool blank);
  // The caller has applied an update while the state was not whole, on this rank or a sibling. The optimizer
  // may have mixed missing parts into copied ones, so all must be checked again.
  void updated_in_part();
  // The donors have applied an update that the caller has not, so each trained slice is probably out of date.
  void missed_update();
  // Any part of the state may be wrong, so all must be checked against a donor.
  void doubt();

  // The bytes of the slices that are taken to be current, and the time that it took to get them.
  std::uint64_t bytes_held() const { return bytes_held_; }
  Duration time_gained() const { return time_gained_; }
  Duration longest_pause() const;  // The longest that the limited rate may make it wait between two slices.
  // How often a donor's inner step has voided the reads of local pieces.
  std::uint64_t interruptions() const { return interruptions_; }
  // Whether a slice has differed from the donors' checksums however often it was copied.
  bool take_mismatch() { return std::exchange(mismatch_, false); }
  std::uint64_t donors_digest() const { return donors_digest_; }  // It came with the snapshot.
  std::set<ReplicaId> take_unreachable() { return std::exchange(unreachable_, {}); }
  std::vector<ReplicaId> donors() const { return {donors_used_.begin(), donors_used_.end()}; }
  std::uint64_t bytes_read() const { return bytes_read_; }

  // These are for any thread.
  void wake() { reader_->wake(); }
  void report(Heartbeat& heartbeat) const;

 private:
  enum class Stage : std::uint8_t { kMissing, kSuspect, kCopied, kVerified };
  struct Chunk {
    memory::Key key;
    std::uint64_t offset;
    memory::Span span;
    std::uint64_t expected = 0;  // The donor's checksum.
  };
  struct Slice {
    Piece::Kind kind;
    std::size_t piece = 0;
    Stage stage = Stage::kMissing;
    std::vector<Chunk> chunks;
    std::size_t bytes = 0;
    Duration took{};
    std::optional<std::uint64_t> copied_at;  // A version.
    int mismatches = 0;
    bool sample = false;  // Its first comparison shows whether the rest of its piece is worth comparing.

    // Of the reads that are under way.
    std::size_t reads_left = 0;
    bool failed = false;

    bool local() const { return kind == Piece::Kind::kLocal; }
    bool needs_copy() const { return stage == Stage::kMissing; }
    bool needs_check() const { return !needs_copy() || local(); }
  };
  // The healer reads from a peer only once that has offered this version. A peer that is itself healing never
  // does.
  struct Donor {
    Peer peer;
    SnapshotHeader header{};
    bool offers = false;
    bool near = false;  // Its GPU's memory is mapped here.
    std::size_t reads = 0;
    std::size_t bytes = 0;  // These two count what is in flight.
    Time next_header_read;
  };
  struct PendingRead {
    enum class Kind : std::uint8_t { kHeader, kSnapshot, kVersion, kCopy, kChecksum } kind;
    Donor* donor;
    Slice* slice = nullptr;
    Chunk* chunk = nullptr;
  };

  void cut(const std::vector<Piece>& pieces, std::size_t index, memory::Key key);
  void set_stage(Slice& slice, Stage stage);
  void aim(const Source& source);
  void fill_queue();
  void prefault();
  void post(const PendingRead& pending);
  Time post_header_reads(Time now);
  Time post_slices(Time now);
  Donor* least_busy();
  void poll(Time deadline);
  // False if the reads in flight are of no more use.
  bool complete(const PendingRead& pending, const memory::Completion& completion);
  void settle(const std::vector<Slice*>& slices);
  Duration time_at_rate(std::size_t bytes) const;

  Platform& platform_;
  const ReplicaId self_;
  const double rate_;
  const std::size_t best_read_bytes_;
  std::vector<Slice> slices_;
  std::size_t window_bytes_ = 0;  // The most that may be in flight from one donor.
  std::size_t largest_slice_ = 0;
  std::size_t verified_ = 0;
  std::atomic<std::uint64_t> total_bytes_ = 0;
  std::atomic<std::uint64_t> bytes_held_ = 0;
  std::atomic<std::uint64_t> reads_done_ = 0;
  std::uint64_t bytes_read_ = 0;
  std::uint64_t interruptions_ = 0;
  Duration time_gained_{};
  std::optional<Time> next_copy_;
  std::optional<std::uint64_t> snapshot_version_;
  std::uint64_t donors_digest_ = 0;
  bool mismatch_ = false;
  std::string local_donor_;  // Its address.
  std::set<ReplicaId> donors_used_;
  std::set<ReplicaId> unreachable_;

  // For one version and epoch.
  std::optional<std::pair<std::uint64_t, std::uint64_t>> aimed_at_;
  Duration timeout_{};
  std::deque<Donor> donors_;
  std::optional<Time> first_offer_;
  std::string snapshot_;

  // Until the next pause.
  std::deque<Slice*> queue_;
  std::map<std::uint64_t, PendingRead> pending_reads_;
  memory::Version local_version_ = 0;
  bool awaiting_ = false;  // It waits for the snapshot, or for the version of the local pieces' slot.
  std::optional<Time> gaining_since_;
  std::uint64_t serial_ = 0;

  std::optional<Prefaulter> prefaulter_;
  memory::Processors processors_;
  const std::unique_ptr<memory::Reader> reader_;
};

}  // namespace viceroy::ft
