// Taking snapshots. For each request the ranks agree twice: on whether to take one, and that all have.
#include "snapshot/snapshots.h"

#include <algorithm>
#include <utility>

namespace viceroy::snapshot {
namespace {

using namespace std::chrono_literals;

// Parity shares the network with training, so after an update it rests for this many times as long.
constexpr int kParityRest = 3;
// A GPU's copy engine slows its kernels by about one part in this many while it runs.
constexpr int kCopyEngineShare = 50;

template <class... Values>
std::uint64_t hash_of(const Values&... values) {
  const std::string bytes = (wire::encode(values) + ...);
  return memory::checksum(bytes.data(), bytes.size());
}

}  // namespace

bool Held::intact() const {
  std::vector<memory::Span> tensors;
  tensors.reserve(entries.size());
  for (const Entry& entry : entries) tensors.push_back(bytes.part(entry.offset, entry.size));
  memory::Processors processors;
  return verify(entries, tensors, true, processors);
}

Snapshots::Snapshots(std::unique_ptr<memory::Transport> transport, Options options)
    : platform_(*options.platform),
      rank_(options.rank),
      ranks_(options.hosts.size()),
      device_(options.device),
      has_parity_(options.parity),
      most_bytes_(options.most_bytes),
      sets_(options.hosts),
      part_layout_(hash_of(options.layout, rank_, ranks_)),
      parity_layout_(hash_of(part_layout_, sets_.of(rank_))),
      parities_(std::move(options.parities)),
      peers_(platform_, std::move(transport), options.addresses, rank_),
      // No transport's address is used twice.
      rotation_(has_parity_ ? sets_.slots() : 2, hash_of(options.addresses)) {
  for (auto& buffer : options.slots) slots_.push_back({std::move(buffer)});
  if (sets_.of(rank_).size() > 1) parity_reads_ = peers_.make_reads();
  worker_ = platform_.start_thread([this] { work(); });
}

void Snapshots::close() {
  stop("they have been closed");
  worker_.reset();
  parity_thread_.reset();
}

void Snapshots::stop(const std::string& cause) {
  {
    const ft::Lock lock(mutex_);
    if (!stopped_.empty()) return;
    stopped_ = cause;
    changed_->notify_all();
  }
  if (parity_reads_) parity_reads_->close();
  peers_.close();
}

std::string Snapshots::stopped() {
  const ft::Lock lock(mutex_);
  return stopped_;
}

// ---- The caller's side.

void Snapshots::await_idle(ft::Lock& lock) {
  const ft::Time began = platform_.now();
  verdict_ = verdict_.value_or(false);
  changed_->notify_all();
  while (stage_ != Stage::kIdle) changed_->wait_until(lock, platform_.now() + 1h);
  stall_ += platform_.now() - began;
}

bool Snapshots::due(std::uint64_t step) {
  ft::Lock lock(mutex_);
  await_idle(lock);
  return stopped_.empty() && rotation_.due(step);
}

void Snapshots::take(Request request, void* stream) {
  ft::Lock lock(mutex_);
  await_idle(lock);
  if (!stopped_.empty()) return;
  const Duration stall = std::exchange(stall_, {});
  if (const auto copy_time = std::exchange(copy_time_, {}))
    pace_.copied(stall, *copy_time / (device_ == memory::kHost ? 1 : kCopyEngineShare));
  const ft::Time now = platform_.now();
  if (last_request_ && request.step > last_request_->first)
    pace_.stepped((now - last_request_->second - stall) / (request.step - last_request_->first));
  last_request_ = {request.step, now};
  if (std::exchange(distrusted_, false)) {
    for (Slot& slot : slots_) slot.entries.clear();
  }
  if (request.overlapped) {
    lock.unlock();
    wait_for(stream);
    const ft::Time began = platform_.now();
    add_checks(request.tensors, processors_);
    stall_ += platform_.now() - began;
    lock.lock();
    if (!stopped_.empty()) return;  // The worker may have ended meanwhile.
  } else {
    fence_.after(stream, [] {});
  }
  request.hold &= !held_serial_;
  held_.reset();
  verdict_.reset();
  request_ = std::move(request);
  stage_ = Stage::kRequested;
  changed_->notify_all();
}

bool Snapshots::copying() {
  const ft::Lock lock(mutex_);
  return stage_ == Stage::kRequested || stage_ == Stage::kCopying;
}

bool Snapshots::wait(ft::Time deadline) {
  const ft::Time began = platform_.now();
  ft::Lock lock(mutex_);
  const auto ended = [this] { return stage_ != Stage::kRequested && stage_ != Stage::kCopying; };
  while (!ended() && platform_.now() < deadline) changed_->wait_until(lock, deadline);
  stall_ += platform_.now() - began;
  return ended();
}

void Snapshots::confirm(bool good) {
  const ft::Lock lock(mutex_);
  verdict_ = verdict_.value_or(good);
  changed_->notify_all();
}

void Snapshots::distrust() {
  const ft::Lock lock(mutex_);
  distrusted_ = true;
}

bool Snapshots::torn() {
  const ft::Lock lock(mutex_);
  return torn_;
}

std::optional<Held> Snapshots::held() {
  const ft::Lock lock(mutex_);
  return std::exchange(held_, {});
}

void Snapshots::release() {
  const ft::Lock lock(mutex_);
  held_serial_.reset();
}

std::optional<Point> Snapshots::last() {
  const ft::Lock lock(mutex_);
  return last_;
}

// ---- The worker's side.

void Snapshots::work() {
  for (ft::Lock lock(mutex_); stopped_.empty() || stage_ != Stage::kIdle;) {
    if (stage_ == Stage::kIdle) {
      changed_->wait_until(lock, platform_.now() + 1h);
      continue;
    }
    Request request = std::move(request_);
    stage_ = Stage::kCopying;
    lock.unlock();
    std::string error;
    try {
      serve(request);
    } catch (const std::exception& failure) {
      error = failure.what();  // If the GPU has failed, the caller will meet that error too.
    }
    if (!error.empty()) stop(error);
    lock.lock();
    last_ = rotation_.last();
    stage_ = Stage::kIdle;
    changed_->notify_all();
  }
}

void Snapshots::set_stage(Stage stage) {
  const ft::Lock lock(mutex_);
  stage_ = stage;
  changed_->notify_all();
}

Layout Snapshots::lay_out(const Request& request) const {
  Layout layout(request.tensors, request.blob, rank_, split_ ? ranks_ : 1);
  if (layout.size() > most_bytes_) {
    throw std::runtime_error("the state of rank " + std::to_string(rank_) + " has grown to " +
                             std::to_string(layout.size() >> 20) + " MiB, and its host has room for " +
                             std::to_string(most_bytes_ >> 20) + " MiB in each snapshot");
  }
  return layout;
}

Status Snapshots::status_for(const Request& request) {
  const ft::Lock lock(mutex_);
  Status status{.step = request.step, .branch = request.branch, .parity = parity_};
  if (held_serial_) status.held = {*held_serial_};
  status.wants_parity = has_parity_ && sets_.any() && request.alone && platform_.now() >= parity_rests_until_;
  return status;
}

Status Snapshots::agree(const Status& own) {
  return peers_.agree(own, [](const std::vector<Status>& each) {
    Status all = each[0];
    for (const Status& status : each) all.add(status);
    return all;
  });
}

void Snapshots::serve(Request& request) {
  if (!std::exchange(surveyed_, true)) rotation_.adopt(survey({}), false);
  fence_.drain();
  add_checks(request.tensors, processors_);

  Status own = status_for(request);
  own.able = request.able;
  own.urgent = request.hold || (request.alone && !rotation_.last());
  own.interval = pace_.interval(request.alone);
  own.shared_digest = shared_digest(request.tensors);
  // Pinning slows training a little, so it does not begin in the step right after a restore.
  std::optional<Layout> layout;
  if (!rotation_.last() || rotation_.last()->step != request.step) {
    const std::size_t size = layout.emplace(lay_out(request)).size();
    for (Slot& slot : std::span(slots_).first(request.alone && has_parity_ ? sets_.slots() : 2)) {
      // While other groups hold the state, the snapshot is in no hurry, and they would wait for a slow step.
      request.alone || own.urgent ? slot.buffer->reserve(size) : slot.buffer->reserve_slowly(size);
      own.ready &= slot.buffer->ready();
    }
  }
  Status all = agree(own);
  const std::optional<Point> point = rotation_.begin(all);
  if (!point) {
    set_stage(Stage::kSealing);
    return guard(all);
  }

  const bool alike = all.shared_digest.has_value();
  if (std::exchange(split_, alike) != alike || !layout) layout.emplace(lay_out(request));
  Slot& slot = *std::ranges::find_if(
      slots_, [&](const Slot& each) { return !each.point || !rotation_.keeps(*each.point); });
  const ft::Time began = platform_.now();
  const Header header = copy(request, *layout, slot, *point);
  if (!all.urgent && !request.verified) copy_time_ = platform_.now() - began;
  const bool unchanged = !request.overlapped || is_unchanged(request, slot);
  if (!unchanged) slot.entries.clear();
  set_stage(Stage::kSealing);

  const bool good = await_verdict(request) && unchanged;
  if (good) seal(*slot.buffer, header);
  own = status_for(request);
  own.able = good;
  all = agree(own);
  rotation_.finish(*point, all);
  guard(all);
}

Header Snapshots::copy(const Request& request, const Layout& layout, Slot& slot, const Point& point) {
  unseal(*slot.buffer);
  slot.point = point;
  slot.buffer->reserve(layout.size());
  write_part(*slot.buffer, layout, request.tensors, std::exchange(slot.entries, {}), processors_, [this] {
    if (const std::string cause = stopped(); !cause.empty()) throw Interrupted(cause);
    ++progress_;
  });
  slot.entries = layout.entries;
  if (request.hold) {
    const ft::Lock lock(mutex_);
    held_serial_ = point.serial;
    held_ = {slot.buffer->bytes(), layout.entries};
  }
  return {point, part_layout_, layout.size(), layout.manifest_offset,
          memory::checksum(layout.manifest.data(), layout.manifest.size())};
}

bool Snapshots::is_unchanged(const Request& request, const Slot& slot) {
  std::vector<Tensor> now = request.tensors;
  for (Tensor& tensor : now) tensor.checks.clear();
  add_checks(now, processors_);
  const bool same = std::ranges::equal(now, request.tensors, {}, &Tensor::checks, &Tensor::checks) &&
                    (!request.verified || Held{slot.buffer->bytes(), slot.entries}.intact());
  const ft::Lock lock(mutex_);
  torn_ |= !same;
  return same;
}

bool Snapshots::await_verdict(const Request& request) {
  if (request.confirmed) return true;
  ft::Lock lock(mutex_);
  while (!verdict_ && stopped_.empty()) changed_->wait_until(lock, platform_.now() + 1h);
  return verdict_.value_or(false);
}

// ---- Parity, which has a thread of its own since it may take many steps.

void Snapshots::guard(const Status& all) {
  const std::optional<Point> point = rotation_.guard(all);
  if (!point || !parity_reads_) return;
  const std::uint64_t offer = peers_.offer({.part = expose(*slot_of(*point))});
  parity_thread_.reset();
  {
    const ft::Lock lock(mutex_);
    parity_ = Status::Parity::kRunning;
  }
  parity_thread_ = platform_.start_thread([this, point, offer, guarded = rotation_.guarded()] {
    const ft::Time began = platform_.now();
    Status::Parity outcome = Status::Parity::kDone;
    try {
      update_parity(*point, offer, guarded);
    } catch (const std::exception&) {
      outcome = Status::Parity::kFailed;  // The point that was guarded stays so, and a later one is tried.
    }
    const ft::Lock lock(mutex_);
    parity_ = outcome;
    parity_rests_until_ = platform_.now() + kParityRest * (platform_.now() - began);
  });
}

std::optional<Header> Snapshots::parity_header(const Buffer& buffer) const {
  const auto header = read_header(buffer);
  return header && header->layout == parity_layout_ ? header : std::nullopt;
}

void Snapshots::update_parity(const Point& point, std::uint64_t offer, const std::optional<Point>& guarded) {
  const auto point_in = [&](const auto& buffer) {
    const auto header = parity_header(*buffer);
    return header ? std::optional(header->point) : std::nullopt;
  };
  // After a rebuild the survivors have it already, and it still covers the rank that was rebuilt.
  if (std::ranges::count(parities_, point, point_in) > 0) return;
  Buffer& buffer = **std::ranges::min_element(parities_, {}, [&](const auto& each) {
    return std::pair(guarded && point_in(each) == guarded, point_in(each));
  });
  const std::vector<Rank>& set = sets_.of(rank_);
  const SetView view{set, peers_.read_offers(*parity_reads_, set, offer), rank_};
  unseal(buffer);
  seal(buffer, {point, parity_layout_, compute_parity(view, buffer, *parity_reads_)});
}

}  // namespace viceroy::snapshot
