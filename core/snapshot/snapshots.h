// One rank's snapshots in host memory: takes them in the background, and restores one after a restart.
//
// The group is fixed. All its ranks call `find`, `fill`, `check` and `take` alike, each from one thread, and
// restore before they take.
#pragma once

#include <map>

#include "snapshot/parity.h"

namespace viceroy::snapshot {

struct Options {
  Rank rank = 0;
  std::vector<std::string> addresses;             // Of all ranks' transports.
  std::vector<std::uint32_t> hosts;               // As ParitySets takes them.
  std::uint64_t layout = 0;                       // A part that was made with another is never restored.
  int device = memory::kHost;                     // The one whose streams change the tensors.
  bool parity = true;                             // False if the hosts have no room for it.
  std::size_t most_bytes = SIZE_MAX;              // A larger part ends the snapshots.
  std::vector<std::unique_ptr<Buffer>> slots;     // There are kMostSlots,
  std::vector<std::unique_ptr<Buffer>> parities;  // and kParityBuffers.
  ft::Platform* platform = &ft::this_process();
};

struct Request {
  std::uint64_t step = 0;
  std::uint64_t branch = 0;
  std::vector<Tensor> tensors;
  std::string blob;
  bool able = true;       // False if this rank has no state to give. Then no rank takes a snapshot.
  bool confirmed = true;  // False if the state has yet to pass a check. The part then waits for `confirm`.
  bool alone = true;      // No other group has the state, so snapshots are frequent and have parity.
  bool hold = false;      // A checkpoint is to be written from this part. See `held`.
  // Code that may write to the tensors runs before `wait`. So `take` itself makes their checksums, and the
  // part counts only if they still have those when the copy is done. See `torn`.
  bool overlapped = false;
  // The copy's bytes are checked too, which finds a write that was undone meanwhile. That takes the host
  // long.
  bool verified = false;
};

// The points that may be restored.
struct Filter {
  // As the highest branch's step, it allows all of that branch and of any higher one.
  static constexpr std::uint64_t kOpenEnd = UINT64_MAX;

  std::uint64_t lowest_step = 0;
  std::optional<std::map<std::uint64_t, std::uint64_t>> branches;  // Each with its highest step.

  bool allows(const Point& point) const;
};

struct Found {
  Point point;
  std::vector<Rank> rebuilt;   // From parity.
  std::size_t bytes_read = 0;  // By this rank, for that.
  Manifest manifest;
};

// A part that is not overwritten before `release`.
struct Held {
  memory::Span bytes;
  std::vector<Entry> entries;

  // Whether its bytes are those that the tensors had. From any thread.
  bool intact() const;
};

class Snapshots {
 public:
  // A group of one rank needs no transport.
  Snapshots(std::unique_ptr<memory::Transport> transport, Options options);
  ~Snapshots() { close(); }  // NOLINT(bugprone-exception-escape): it only joins threads.
  // Afterwards no thread reads the caller's tensors.
  void close();

  // ---- Restoring. These throw Interrupted. If `fill` or `check` returns false, which it does on all ranks
  // alike, the tensors hold garbage, and `find` gives the next best point.

  std::optional<Found> find(const Filter& filter, const Progress& progress);
  bool fill(const std::vector<memory::Span>& tensors, void* stream, const Progress& progress);
  // After each tensor that has a holder has been sent from there to the other ranks.
  bool check(const std::vector<memory::Span>& tensors, void* stream);
  // Why `find` has found nothing, or has passed over a point.
  const std::string& cause() const { return cause_; }
  bool foreign() const { return choice_.foreign; }

  // ---- Taking.

  // If this is false, which it is on all ranks alike, they may leave out the `take`.
  bool due(std::uint64_t step);
  // The state is the tensors' once `stream` has done its present work. They must not change before `wait`
  // has returned true. The group may decide to take no snapshot.
  void take(Request request, void* stream);
  bool copying();
  bool wait(ft::Time deadline);                         // Returns whether the copy has ended.
  std::uint64_t progress() const { return progress_; }  // It rises while a copy advances.
  // For a request that was not confirmed. Without this call, the next `due` or `take` drops the part.
  void confirm(bool good);
  // The tensors may have changed during a copy, so no part's bytes are used again for a later one.
  void distrust();
  bool torn();  // Whether the tensors of any overlapped request have changed during its copy.
  // After `wait`, if the request asked for it and a snapshot was taken.
  std::optional<Held> held();
  void release();  // From any thread.
  // The newest whole point that this start of the group has made or restored.
  std::optional<Point> last();
  // Ends snapshots for the whole group. What has been taken stays.
  void stop(const std::string& cause);
  std::string stopped();  // Why they have ended, if they have.

 private:
  struct Slot {
    std::unique_ptr<Buffer> buffer;
    std::optional<Point> point;  // Also while its part is not sealed.
    std::vector<Entry> entries;  // Those whose bytes are known to be there.
  };
  enum class Stage : std::uint8_t { kIdle, kRequested, kCopying, kSealing };

  // In restoring.cpp.
  Choice survey(const Filter& filter);
  std::optional<Header> part_header(const Slot& slot) const;
  Slot* slot_of(const Point& point);
  Place expose(const Slot& slot);
  std::size_t rebuild(const Progress& progress);
  void pass_over(bool for_good);
  void adopt();
  void wait_for(void* stream);

  // In snapshots.cpp.
  void await_idle(ft::Lock& lock);
  void work();
  void serve(Request& request);
  Layout lay_out(const Request& request) const;
  Status status_for(const Request& request);
  Status agree(const Status& own);
  Header copy(const Request& request, const Layout& layout, Slot& slot, const Point& point);
  bool is_unchanged(const Request& request, const Slot& slot);
  void set_stage(Stage stage);
  bool await_verdict(const Request& request);
  void guard(const Status& all);
  void update_parity(const Point& point, std::uint64_t offer, const std::optional<Point>& guarded);
  std::optional<Header> parity_header(const Buffer& buffer) const;

  ft::Platform& platform_;
  const Rank rank_;
  const std::size_t ranks_;
  const int device_;
  const bool has_parity_;
  const std::size_t most_bytes_;
  const ParitySets sets_;
  const std::uint64_t part_layout_;
  const std::uint64_t parity_layout_;
  std::vector<Slot> slots_;
  const std::vector<std::unique_ptr<Buffer>> parities_;
  Peers peers_;
  memory::Processors processors_;
  memory::Processor& fence_ = processors_[device_];

  // These belong to the worker while it has a request, and otherwise to the caller.
  Rotation rotation_;
  bool surveyed_ = false;
  bool split_ = true;  // The ranks' shared tensors were alike when they were last compared.
  Choice choice_;
  std::vector<Entry> found_;
  std::set<Point> passed_over_;
  std::string cause_;
  Pace pace_;
  std::optional<Duration> copy_time_;  // Of the last request, unless its cost says nothing about the next.

  // For the caller.
  Duration stall_{};
  std::optional<std::pair<std::uint64_t, ft::Time>> last_request_;

  std::atomic<std::uint64_t> progress_ = 0;

  std::mutex mutex_;
  const std::unique_ptr<ft::Condition> changed_ = platform_.make_condition();
  Stage stage_ = Stage::kIdle;
  Request request_;
  std::optional<bool> verdict_;
  bool distrusted_ = false;
  bool torn_ = false;
  std::optional<std::uint64_t> held_serial_;
  std::optional<Held> held_;
  std::optional<Point> last_;
  Status::Parity parity_ = Status::Parity::kDone;
  ft::Time parity_rests_until_;
  std::string stopped_;

  std::unique_ptr<Reads> parity_reads_;
  std::unique_ptr<ft::Thread> parity_thread_;
  std::unique_ptr<ft::Thread> worker_;
};

}  // namespace viceroy::snapshot
