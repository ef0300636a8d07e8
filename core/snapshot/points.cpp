#include "snapshot/points.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace viceroy::snapshot {
namespace {

// Larger sets take less memory, but their rebuild reads more and they survive fewer losses.
constexpr std::size_t kHostsPerSet = 4;
constexpr std::size_t kMostNamed = 8;
constexpr double kBudgetAlone = 0.0125;
constexpr double kBudgetAmongOthers = 0.0025;
constexpr std::size_t kCostsKept = 3;

bool has(const std::vector<Point>& points, const Point& point) {
  return std::ranges::count(points, point) > 0;
}

std::vector<Rank> lacking(const std::vector<Inventory>& inventories, const Point& point) {
  std::vector<Rank> ranks;
  for (Rank rank = 0; rank < inventories.size(); ++rank) {
    if (!has(inventories[rank].parts, point)) ranks.push_back(rank);
  }
  return ranks;
}

bool can_rebuild(const std::vector<Inventory>& inventories, const ParitySets& sets, const Point& point,
                 Rank lost) {
  const auto helps = [&](Rank rank) {
    return rank == lost || (has(inventories[rank].parts, point) && has(inventories[rank].parities, point));
  };
  return sets.of(lost).size() > 1 && std::ranges::all_of(sets.of(lost), helps);
}

bool is_guarded(const std::vector<Inventory>& inventories, const ParitySets& sets, const Point& point) {
  for (Rank rank = 0; rank < inventories.size(); ++rank) {
    const auto& [parts, parities, highest_serial, foreign] = inventories[rank];
    if (!has(parts, point) || (sets.of(rank).size() > 1 && !has(parities, point))) return false;
  }
  return sets.any();
}

std::string cause_of_loss(const std::vector<Inventory>& inventories, const std::set<Point>& points) {
  if (points.empty()) return "no rank has a snapshot";
  std::vector<Rank> fewest = lacking(inventories, *points.begin());
  for (const Point& point : points) {
    if (auto ranks = lacking(inventories, point); ranks.size() < fewest.size()) fewest = std::move(ranks);
  }
  std::string names;
  for (std::size_t index = 0; index < std::min(fewest.size(), kMostNamed); ++index)
    names += (index > 0 ? ", " : "") + std::to_string(fewest[index]);
  if (fewest.size() > kMostNamed) names += " and more";
  return "parity does not cover the lost snapshots of rank" + std::string(fewest.size() > 1 ? "s " : " ") +
         names;
}

}  // namespace

ParitySets::ParitySets(const std::vector<std::uint32_t>& hosts) : set_of_(hosts.size()) {
  std::map<std::uint32_t, std::size_t> places;  // Hosts count in the order of their first ranks.
  for (const std::uint32_t host : hosts) places.try_emplace(host, places.size());
  const std::size_t groups = std::max<std::size_t>(1, places.size() / kHostsPerSet);
  std::map<std::uint32_t, std::size_t> ranks_on;
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> numbers;
  for (Rank rank = 0; rank < hosts.size(); ++rank) {
    const std::pair key(places[hosts[rank]] * groups / places.size(), ranks_on[hosts[rank]]++);
    set_of_[rank] = numbers.try_emplace(key, numbers.size()).first->second;
    sets_.resize(numbers.size());
    sets_[set_of_[rank]].push_back(rank);
  }
  if (std::ranges::all_of(sets_, [](const auto& set) { return set.size() >= kHostsPerSet; }))
    slots_ = kMostSlots;
}

double ParitySets::copies(Rank rank) const {
  const auto others = static_cast<double>(of(rank).size() - 1);
  return static_cast<double>(slots_) + (others > 0 ? kParityBuffers / others : 0);
}

Choice choose(const std::vector<Inventory>& inventories, const ParitySets& sets) {
  Choice choice;
  std::set<Point> points;
  for (const Inventory& inventory : inventories) {
    points.insert(inventory.parts.begin(), inventory.parts.end());
    choice.highest_serial = std::max(choice.highest_serial, inventory.highest_serial);
    choice.foreign |= inventory.foreign;
  }
  for (auto point = points.rbegin(); point != points.rend() && !choice.guarded; ++point) {
    std::vector<Rank> lost = lacking(inventories, *point);
    const auto covered = [&](Rank rank) { return can_rebuild(inventories, sets, *point, rank); };
    if (!choice.point && std::ranges::all_of(lost, covered)) {
      choice.point = *point;
      choice.rebuilt = std::move(lost);
    }
    if (is_guarded(inventories, sets, *point)) choice.guarded = *point;
  }
  if (!choice.point) choice.cause = cause_of_loss(inventories, points);
  return choice;
}

void Status::add(const Status& other) {
  able = able && other.able && step == other.step && branch == other.branch;
  ready &= other.ready;
  urgent |= other.urgent;
  interval = std::max(interval, other.interval);
  for (const std::uint64_t serial : other.held) {
    if (std::ranges::count(held, serial) == 0) held.push_back(serial);
  }
  if (shared_digest != other.shared_digest) shared_digest.reset();
  parity = std::max(parity, other.parity);
  wants_parity &= other.wants_parity;
}

void Rotation::adopt(const Choice& choice, bool restored) {
  serial_ = std::max(serial_, choice.highest_serial);
  guarded_ = choice.guarded;
  last_ = restored ? choice.point : std::nullopt;
  whole_.clear();
  if (guarded_) whole_.push_back(*guarded_);
  if (choice.point && choice.point != guarded_ && (restored || choice.rebuilt.empty()))
    whole_.push_back(*choice.point);
}

bool Rotation::due(std::uint64_t step) const {
  return !last_ || step < last_->step || step - last_->step >= interval_;
}

std::optional<Point> Rotation::begin(const Status& all) {
  settle_parity(all);
  interval_ = all.interval;
  const bool wanted = all.urgent || (all.ready && due(all.step));
  if (!all.able || !wanted || !make_room(all.held)) return {};
  return Point{++serial_, session_, all.step, all.branch};
}

// The newest whole point gives up its slot only if no other is free, and only while an older whole one stays.
bool Rotation::make_room(const std::vector<std::uint64_t>& held) {
  std::set<std::uint64_t> kept(held.begin(), held.end());
  if (guarded_) kept.insert(guarded_->serial);
  if (guarding_) kept.insert(guarding_->serial);
  if (!whole_.empty() && kept.size() + 1 < slots_) kept.insert(whole_.back().serial);
  const auto stays = [&](const Point& point) { return kept.contains(point.serial); };
  if (kept.size() >= slots_ || (!whole_.empty() && std::ranges::none_of(whole_, stays))) return false;
  std::erase_if(whole_, [&](const Point& point) { return !stays(point); });
  kept_ = std::move(kept);
  return true;
}

void Rotation::finish(const Point& point, const Status& all) {
  settle_parity(all);
  if (all.able) last_ = whole_.emplace_back(point);
}

// The point that was guarded before is given up only when every rank has the new parity.
void Rotation::settle_parity(const Status& all) {
  if (!guarding_ || all.parity == Status::Parity::kRunning) return;
  if (all.parity == Status::Parity::kDone) guarded_ = guarding_;
  guarding_.reset();
}

std::optional<Point> Rotation::guard(const Status& all) {
  if (!all.wants_parity || guarding_ || whole_.empty() || whole_.back() == guarded_) return {};
  return guarding_ = whole_.back();
}

void Pace::copied(Duration stall, Duration background) {
  costs_.emplace_back(stall, background);
  if (costs_.size() > kCostsKept) costs_.pop_front();
}

// The least of the last costs counts, so that one pause of the host does not put off the next snapshot.
std::uint64_t Pace::interval(bool alone) const {
  if (costs_.size() < kCostsKept || step_ <= Duration()) return 1;
  Duration cost = Duration::max();
  for (const auto& [stall, background] : costs_) cost = std::min(cost, alone ? stall : stall + background);
  const double steps =
      std::chrono::duration<double>(cost) / step_ / (alone ? kBudgetAlone : kBudgetAmongOthers);
  return static_cast<std::uint64_t>(std::clamp(std::ceil(steps), 1.0, 1e6));
}

}  // namespace viceroy::snapshot
