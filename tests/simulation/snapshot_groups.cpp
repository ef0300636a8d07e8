#include "snapshot_groups.h"

#include "host_memory.h"
#include "model.h"
#include "transport.h"

namespace viceroy::simulation {
namespace {

using snapshot::Point;
using snapshot::Rank;
using snapshot::Snapshots;

constexpr Duration kStepTime = 100ms;
constexpr int kStarts = 8;

// It is a function of the history. Each start of the group computes other values for the same step, as a
// GPU's kernels may, so parts from two starts never pass for one state.
struct RankState {
  RankState(Rank rank, std::uint64_t history, std::uint64_t step, bool alike)
      : own(40 + 24 * (rank % 3) + (step > 2 ? 100 : 0)), frozen(32, rank) {
    for (std::size_t index = 0; index < own.size(); ++index) own[index] = mix(history + rank, index);
    for (Words& words : shared) words.assign(24, mix(history, &words - shared.data() + (alike ? 0 : rank)));
  }
  bool operator==(const RankState&) const = default;

  std::vector<memory::Span> spans() {
    return {span_of(frozen), span_of(own), {}, span_of(shared[0]), span_of(shared[1])};
  }

  Words own, frozen;
  std::array<Words, 2> shared;
};

struct Trainer final : ft::Platform {
  Trainer(Scheduler& scheduler, Host host) : scheduler(scheduler), process{host} {}

  Time now() override { return scheduler.now(); }
  std::unique_ptr<ft::Condition> make_condition() override { return scheduler.make_condition(); }
  std::unique_ptr<ft::Thread> start_thread(std::function<void()> body) override {
    return scheduler.start_thread(process, std::move(body));
  }
  std::unique_ptr<ft::Uplink> make_uplink(const net::Limits& /*limits*/) override { return nullptr; }
  std::optional<std::string> redirection(const std::string& /*job*/) override { return {}; }

  Scheduler& scheduler;
  Process process;
  std::unique_ptr<memory::Transport> transport;
  std::optional<RankState> state;
  std::uint64_t barriers = 0;
};

class Group {
 public:
  Group(std::uint64_t seed, GroupStats& stats) : random_(mix(seed, 2)), stats_(stats) {
    for (Rank rank = 0; rank < hosts_ * ranks_per_host_; ++rank) host_of_.push_back(rank / ranks_per_host_);
    memory_.resize(host_of_.size());
    tick();
  }

  void run() {
    for (int start = 0; start < kStarts; ++start) {
      start_ranks();
      const Time end = scheduler_.now() + random_.up_to(random_.chance(3) ? 100ms : 3s);
      while (scheduler_.now() < end) scheduler_.run_next();
      kill_ranks();
      if (random_.chance(3)) lose_hosts();
      if (random_.chance(6)) flip_a_bit();
    }
  }

 private:
  void tick() {
    fabric_.tick(10ms);
    scheduler_.at(scheduler_.now() + 10ms, nullptr, [this] { tick(); });
  }

  void start_ranks() {
    ranks_.clear();
    addresses_.clear();
    for (const Host host : host_of_) {
      Trainer& trainer = trainers_.emplace_back(scheduler_, host);
      trainer.transport = fabric_.make_transport(trainer.process);
      addresses_.push_back(trainer.transport->address());
      ranks_.push_back(&trainer);
    }
    restored_.reset();
    salt_ = random_.next();
    for (Rank rank = 0; rank < ranks_.size(); ++rank)
      scheduler_.start(ranks_[rank]->process, [this, rank] { main(rank); });
  }

  // One dies first, and the others run on for a moment.
  void kill_ranks() {
    ranks_[random_.below(ranks_.size())]->process.dead = true;
    for (const Time end = scheduler_.now() + random_.up_to(50ms); scheduler_.now() < end;)
      scheduler_.run_next();
    for (Trainer* trainer : ranks_) trainer->process.dead = true;
    for (const Time deadline = scheduler_.now() + 10s; scheduler_.running_fibers() > 0; scheduler_.run_next())
      require(scheduler_.now() < deadline, "a killed group's threads end");
  }

  // The newest point of which every rank's buffers from `first` to `end` have a header.
  std::optional<Point> on_all_ranks(std::size_t first, std::size_t end) const {
    std::map<Point, std::size_t> counts;
    for (const HostMemory& memory : memory_) {
      std::set<Point> own;
      for (std::size_t index = first; index < end; ++index) {
        snapshot::Header header;
        std::memcpy(&header, memory.files[index]->bytes.data(), sizeof header);
        if (header.point.serial > 0) own.insert(header.point);
      }
      for (const Point& point : own) ++counts[point];
    }
    std::erase_if(counts, [&](const auto& entry) { return entry.second < memory_.size(); });
    return counts.empty() ? std::nullopt : std::optional(counts.rbegin()->first);
  }

  void lose_hosts() {
    const int count = 1 + random_.chance(4);
    // Once all ranks have had parity, they always have it for some point.
    const bool covered = count == 1 && guarded_ && !flipped_;
    lowest_step_ = covered ? std::optional<std::uint64_t>(0) : std::nullopt;
    guarded_ = false;
    for (int lost = 0; lost < count; ++lost) {
      const Host host = random_.below(hosts_);
      for (Rank rank = 0; rank < memory_.size(); ++rank) {
        if (host_of_[rank] == host) memory_[rank] = {};
      }
    }
  }

  void flip_a_bit() {
    HostMemory::File& file = *memory_[random_.below(memory_.size())].files[random_.below(5)];
    if (file.size <= snapshot::kHeaderBytes) return;
    const std::size_t rest = file.size - snapshot::kHeaderBytes;
    file.bytes[random_.chance(8) ? random_.below(72) : snapshot::kHeaderBytes + random_.below(rest)] ^=
        std::byte{4};
    flipped_ = true;
    lowest_step_.reset();
  }

  // A collective of training.
  void barrier(Trainer& own) {
    const auto behind = [&, count = ++own.barriers](const Trainer* each) { return each->barriers < count; };
    while (!own.process.dead && std::ranges::any_of(ranks_, behind)) scheduler_.sleep(5ms);
    if (own.process.dead) throw std::runtime_error("killed");
  }

  void main(Rank rank) {
    Trainer& own = *ranks_[rank];
    snapshot::Options options{.rank = rank, .addresses = addresses_, .hosts = host_of_, .platform = &own};
    memory_[rank].open(options, scheduler_, own.process, block_time_);
    Snapshots snapshots(ranks_.size() > 1 ? std::move(own.transport) : nullptr, std::move(options));
    try {
      const auto [step, history] = restore(rank, snapshots);
      train(rank, snapshots, step, history);
    } catch (const Violation& violation) {  // The snapshots' threads cannot be joined while it unwinds.
      scheduler_.at(scheduler_.now(), nullptr, [violation] { throw violation; });
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it or a peer has been killed.
    }
  }

  using Position = std::pair<std::uint64_t, std::uint64_t>;  // A step and its history.

  Position restore(Rank rank, Snapshots& snapshots) {
    Trainer& own = *ranks_[rank];
    Position position;
    std::optional<snapshot::Found> found;
    while ((found = snapshots.find({}, [] {}))) {
      position = {found->point.step, wire::decode<std::uint64_t>(found->manifest.blob)};
      const auto spans = own.state.emplace(99 * 3 + rank, 0, position.first, alike_).spans();
      if (!snapshots.fill(spans, nullptr, [] {})) continue;
      barrier(own);
      for (std::size_t index = 0; index < spans.size(); ++index) {
        const auto holder = found->manifest.entries[index].holder;
        if (holder && holder != rank)
          std::memcpy(spans[index].data, ranks_[*holder]->state->spans()[index].data, spans[index].size);
      }
      barrier(own);
      if (snapshots.check(spans, nullptr)) break;
    }
    if (!found) position = {};
    if (own.process.dead) throw std::runtime_error("killed");
    require(!found || own.state == RankState(rank, position.second, position.first, alike_),
            "a restored state is whole");
    require(restored_.value_or(position) == position, "all ranks go back to the same point");
    if (std::exchange(restored_, position)) return position;
    require(!lowest_step_ || found, "a whole point is left");
    require(position.first >= lowest_step_.value_or(0), "a kill costs no more steps than it must");
    require(!found || abandoned_.count(position.second) == 0, "abandoned steps never come back");
    ++(!found ? stats_.from_nothing : found->rebuilt.empty() ? stats_.from_memory : stats_.from_parity);
    stats_.damaged += snapshots.cause().find("checksum") != std::string::npos;
    if (lowest_step_) lowest_step_ = 0;
    if (!found) guarded_ = false;
    return position;
  }

  void train(Rank rank, Snapshots& snapshots, std::uint64_t step, std::uint64_t history) {
    Trainer& own = *ranks_[rank];
    barrier(own);
    if (rank == 0) {
      for (auto later = histories_.upper_bound(step); later != histories_.end();
           later = histories_.erase(later))
        abandoned_.insert(later->second);
    }
    std::optional<snapshot::Held> held;
    for (;; history = mix(history, salt_), ++step) {
      histories_[step] = history;
      snapshot::Request request{.step = step, .blob = wire::encode(history), .confirmed = !checked_};
      for (const memory::Span& span : own.state.emplace(rank, history, step, alike_).spans())
        request.tensors.push_back({.span = span, .shared = request.tensors.size() >= 3});
      request.hold = checkpoints_ && step % 7 == 3;
      snapshots.take(std::move(request), nullptr);
      if (const auto last = snapshots.last(); last && !flipped_) lowest_step_ = lowest_step_.value_or(0);
      // The copy before this one has ended on all ranks, and it was shorter than its step.
      if (every_step_ && lowest_step_ && step > 0 && !flipped_ && snapshots.last()) lowest_step_ = step - 1;
      scheduler_.sleep(kStepTime);
      barrier(own);
      while (!snapshots.wait(scheduler_.now() + 1s)) {
      }
      if (own.process.dead) return;
      if (auto part = snapshots.held()) held = std::move(part);
      if (held && random_.chance(3)) {
        require(flipped_ || held->intact(), "a part stays as it is while a checkpoint is written from it");
        held.reset();
        snapshots.release();
      }
      snapshots.confirm(!random_.chance(20));
      guarded_ |= hosts_ > 1 && on_all_ranks(snapshot::kMostSlots, 5).has_value();
    }
  }

  Random random_;
  GroupStats& stats_;
  const std::uint32_t hosts_ = random_.one_of({1U, 1U, 2U, 3U, 4U, 4U, 5U, 8U});
  const std::uint32_t ranks_per_host_ = hosts_ > 4 ? 1 : 1 + random_.below(2);
  const Duration block_time_ = random_.one_of<Duration>({2ms, 2ms, 8ms, 30ms});
  const double link_rate_ = random_.one_of({1e7, 1e7, 3e5});
  const bool alike_ = !random_.chance(4);
  const bool checked_ = random_.chance(4);
  const bool checkpoints_ = random_.chance(3);
  const bool every_step_ =
      hosts_ == 1 && block_time_ < 10ms && !checked_ && !checkpoints_ && link_rate_ > 1e6;

  Scheduler scheduler_;
  Network network_{scheduler_, random_, link_rate_, {}};
  Fabric fabric_{network_};
  std::vector<std::uint32_t> host_of_;
  std::vector<HostMemory> memory_;
  std::list<Trainer> trainers_;

  // Of the present start.
  std::vector<Trainer*> ranks_;
  std::vector<std::string> addresses_;
  std::optional<Position> restored_;
  std::uint64_t salt_ = 0;

  // What is promised of the next restore.
  std::optional<std::uint64_t> lowest_step_;  // It finds a point, of at least this step.
  bool guarded_ = false;
  bool flipped_ = false;
  std::map<std::uint64_t, std::uint64_t> histories_;  // By step.
  std::set<std::uint64_t> abandoned_;
};

}  // namespace

void simulate_group(std::uint64_t seed, GroupStats& stats) {
  auto* const group = new Group(seed, stats);  // After a violation its fibers are in mid-call.
  group->run();
  delete group;
}

}  // namespace viceroy::simulation
