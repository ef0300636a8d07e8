// Restoring a snapshot. The tensors count as restored only when every rank has found its checksums in them.
#include <algorithm>

#include "snapshot/snapshots.h"

namespace viceroy::snapshot {

bool Filter::allows(const Point& point) const {
  if (point.step < lowest_step) return false;
  if (!branches) return true;
  const auto highest = branches->rbegin();
  if (highest != branches->rend() && highest->second == kOpenEnd && point.branch >= highest->first)
    return true;
  const auto found = branches->find(point.branch);
  return found != branches->end() && point.step <= found->second;
}

std::optional<Header> Snapshots::part_header(const Slot& slot) const {
  const auto header = read_header(*slot.buffer);
  return header && header->layout == part_layout_ ? header : std::nullopt;
}

Snapshots::Slot* Snapshots::slot_of(const Point& point) {
  const auto found = std::ranges::find(slots_, point, &Slot::point);
  return found == slots_.end() ? nullptr : &*found;
}

// If its header has been damaged since, peers read nothing, and a part rebuilt from that fails its checks.
Place Snapshots::expose(const Slot& slot) {
  return peers_.expose(&slot - slots_.data(), slot.buffer->bytes(),
                       part_header(slot).value_or(Header()).size);
}

Choice Snapshots::survey(const Filter& filter) {
  Inventory own;
  const auto list = [&](std::vector<Point>& points, const Point& point) {
    own.highest_serial = std::max(own.highest_serial, point.serial);
    if (filter.allows(point) && !passed_over_.contains(point)) points.push_back(point);
  };
  for (Slot& slot : slots_) {
    const auto header = part_header(slot);
    own.foreign |= !header && read_header(*slot.buffer);
    slot.point.reset();
    if (!header || !read_manifest(*slot.buffer, *header)) continue;
    slot.point = header->point;
    list(own.parts, header->point);
  }
  for (const auto& buffer : parities_) {
    if (const auto header = parity_header(*buffer)) list(own.parities, header->point);
  }
  return peers_.agree(own, [this](const std::vector<Inventory>& all) { return choose(all, sets_); });
}

std::optional<Found> Snapshots::find(const Filter& filter, const Progress& progress) {
  VICEROY_CHECK(!last_request_);
  surveyed_ = true;
  while ((choice_ = survey(filter)).point) {
    const std::size_t bytes_read = choice_.rebuilt.empty() ? 0 : rebuild(progress);
    Slot& slot = *slot_of(*choice_.point);
    slot.buffer->reserve(0);  // It is pinned while the caller makes its tensors.
    const auto header = part_header(slot);
    auto manifest =
        header && header->point == slot.point ? read_manifest(*slot.buffer, *header) : std::nullopt;
    if (!manifest) unseal(*slot.buffer);
    if (peers_.all(manifest.has_value())) {
      found_ = manifest->entries;
      return Found{*choice_.point, choice_.rebuilt, bytes_read, std::move(*manifest)};
    }
    pass_over(true);
  }
  if (cause_.empty()) cause_ = choice_.cause;
  adopt();
  return {};
}

std::size_t Snapshots::rebuild(const Progress& progress) {
  const Point& point = *choice_.point;
  const std::vector<Rank>& set = sets_.of(rank_);
  if (set.size() == 1) return 0;
  if (const Slot* slot = slot_of(point)) {
    Offer offer{.part = expose(*slot)};
    for (std::size_t index = 0; index < parities_.size(); ++index) {
      const auto header = parity_header(*parities_[index]);
      if (header && header->point == point)
        offer.parity = peers_.expose(kMostSlots + index, parities_[index]->bytes(), header->size);
    }
    peers_.offer(offer);
    return 0;
  }
  // A newer part than the chosen one is of no use. An older one is, should this one prove damaged.
  const auto worth = [&](const Slot& slot) { return slot.point < point ? slot.point : std::nullopt; };
  Slot& slot = *std::ranges::min_element(std::span(slots_).first(has_parity_ ? sets_.slots() : 2), {}, worth);
  unseal(*slot.buffer);
  slot.point = point;
  const SetView view{set, peers_.read_offers(peers_.reads(), set, peers_.offer({})), rank_};
  return rebuild_part(view, *slot.buffer, peers_.reads(), progress);
}

void Snapshots::wait_for(void* stream) {
  fence_.after(stream, [] {});
  fence_.drain();
}

bool Snapshots::fill(const std::vector<memory::Span>& tensors, void* stream, const Progress& progress) {
  if (!std::ranges::equal(tensors, found_, {}, &memory::Span::size, &Entry::size))
    throw std::invalid_argument("the tensors' number or sizes differ from the snapshot's");
  Buffer& buffer = *slot_of(*choice_.point)->buffer;
  wait_for(stream);
  read_part(buffer, found_, tensors, processors_, progress);
  const bool whole = verify(found_, tensors, true, processors_);
  if (!whole) unseal(buffer);
  if (peers_.all(whole)) return true;
  // A damaged part is now missing, so parity may give it back. A rebuild would only give the same again.
  pass_over(!choice_.rebuilt.empty());
  return false;
}

bool Snapshots::check(const std::vector<memory::Span>& tensors, void* stream) {
  wait_for(stream);
  if (!peers_.all(verify(found_, tensors, false, processors_))) {
    pass_over(true);
    return false;
  }
  slot_of(*choice_.point)->entries = found_;
  adopt();
  return true;
}

void Snapshots::pass_over(bool for_good) {
  if (for_good) passed_over_.insert(*choice_.point);
  cause_ = "a snapshot in memory failed its checksums";
}

// The group goes on from the choice. Any other point may be of steps that it now abandons.
void Snapshots::adopt() {
  const auto stays = [&](const std::optional<Point>& point) {
    return point && (point == choice_.point || point == choice_.guarded);
  };
  for (Slot& slot : slots_) {
    if (stays(slot.point)) continue;
    unseal(*slot.buffer);
    slot.point.reset();
  }
  for (const auto& buffer : parities_) {
    if (const auto header = parity_header(*buffer); header && !stays(header->point)) unseal(*buffer);
  }
  rotation_.adopt(choice_, true);
  const ft::Lock lock(mutex_);
  last_ = rotation_.last();
}

}  // namespace viceroy::snapshot
