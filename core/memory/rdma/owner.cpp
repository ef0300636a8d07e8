// The owner's side of the verbs paths.
#include "gpu/device.h"
#include "memory/rdma/rdma.h"
#include "memory/unguarded.h"

namespace viceroy::memory::rdma {
namespace {

using Status = Completion::Status;

std::shared_ptr<std::byte> take_bounce_buffers(int device) {
  constexpr std::size_t kSize = kBounceBuffers * kBounceBufferBytes;
  if (device == kHost) return {new std::byte[kSize], std::default_delete<std::byte[]>()};
  // Pinned memory is pooled, because freeing it would wait for all work on the device.
  static std::mutex mutex;
  static auto& spare = *new std::vector<gpu::Resource>;
  const std::lock_guard lock(mutex);
  if (spare.empty()) spare.push_back(gpu::allocate_pinned(device, kSize));
  gpu::Resource memory = std::move(spare.back());
  spare.pop_back();
  return {static_cast<std::byte*>(memory.get()), [memory](std::byte* /*bounce_buffers*/) {
            const std::lock_guard returning(mutex);
            spare.push_back(memory);
          }};
}

class VerbsService final : public tcp::RdmaService {
 public:
  VerbsService(Registry& registry, const Options& options) : registry_(registry), options_(options) {}

  ConnectionInfo offer() override;
  bool accept(const ConnectionInfo& info) override;
  Location locate(const Region& region, const Request& request) override;
  Registry::Grant stage(const Request& request, Processors& processors) override;

 private:
  CardBounceBuffers& bounce_buffers(int device);

  Registry& registry_;
  const Options& options_;
  std::array<std::optional<CardBounceBuffers>, 2> bounce_buffers_;  // For the host, and for GPUs.
  std::array<std::optional<verbs::Connection>, verbs::kMostCards> connections_;
  std::string trouble_;
};

}  // namespace

CardBounceBuffers::CardBounceBuffers(int device, unsigned rights)
    : memory_(take_bounce_buffers(device)),
      registration_(memory_.get(), kBounceBuffers * kBounceBufferBytes, kHost, rights) {}

ConnectionInfo VerbsService::offer() {
  verbs::Registration* versions = registry_.registered_versions();
  if (!versions) trouble_ = "it does not use verbs";
  ConnectionInfo info{.positions = versions ? static_cast<std::uint32_t>(verbs::cards().size()) : 0};
  for (std::size_t rail = 0; rail < info.positions; ++rail) {
    std::optional<verbs::Connection>& connection = connections_[rail];
    try {
      if (!connection) verbs::current_link(verbs::cards()[rail]);
      if (!versions->reaches(1U << rail)) throw std::runtime_error(versions->refusal());
      const verbs::Place place = versions->remote(rail, registry_.directory().versions);
      info.versions = place.address;
      info.version_keys[rail] = place.key;
      info.rails |= 1U << rail;
      if (!connection) continue;
      info.ends[rail] = connection->address();
      (connection->is_connected() ? info.connected : info.connecting) |= 1U << rail;
    } catch (const std::runtime_error& error) {
      connection.reset();
      trouble_ = verbs::cards()[rail].name + ": " + error.what();
    }
  }
  trouble_.copy(info.trouble.data(), info.trouble.size() - 1);
  return info;
}

bool VerbsService::accept(const ConnectionInfo& info) {
  bool started = false;
  for (std::size_t rail = 0; registry_.registered_versions() && rail < verbs::cards().size(); ++rail) {
    if ((info.rails >> rail & 1) == 0) continue;
    const verbs::Card& card = verbs::cards()[rail];
    try {
      connections_[rail].emplace(card, verbs::Completions(card)).start_connecting(info.ends[rail]);
      started = true;
    } catch (const std::runtime_error& error) {
      connections_[rail].reset();
      trouble_ = card.name + ": " + error.what();
    }
  }
  return started;
}

CardBounceBuffers& VerbsService::bounce_buffers(int device) {
  auto& some = bounce_buffers_[device == kHost ? 0 : 1];
  return some ? *some : some.emplace(device, verbs::kRemoteRead | verbs::kRemoteWrite);
}

Location VerbsService::locate(const Region& region, const Request& request) {
  Location location{
      .size = region.span.size, .exported = region.keep_alive != nullptr, .writable = region.writable};
  if (!region.remote) return location;
  verbs::CardSet rails = request.operand & ((1U << verbs::cards().size()) - 1);
  if (rails == 0) return location;
  rails = verbs::nearest(rails, region.span.device);
  verbs::Registration* registration = region.remote.get();
  const std::byte* start = region.span.data;
  const bool direct = options_.direct && request.expected == 0;
  if (!direct || !registration->reaches(rails)) {
    if (direct)
      options_.on_fallback(PathFallback::kUnregistered,
                           registration->refusal() + ", so it is copied on its way to the card");
    registration = &bounce_buffers(region.span.device).registration();
    start = bounce_buffers(region.span.device)[0];
    location.staged = 1;
    if (!registration->reaches(rails)) return location;
  }
  // A Location has room for only so many keys. So a region with very many pieces uses fewer rails, or none,
  // which means TCP.
  const verbs::Pieces& pieces = registration->pieces();
  while (std::popcount(rails) * pieces.count() > location.keys.size()) rails &= ~std::bit_floor(rails);
  location.address = reinterpret_cast<std::uint64_t>(start);
  location.stride = pieces.stride;
  location.rails = rails;
  for (int rail = 0; rails >> rail != 0; ++rail) {
    for (std::size_t offset = 0; (rails >> rail & 1) != 0 && offset < pieces.size; offset += pieces.stride)
      location.keys[location.key_index(rail, offset)] = registration->remote(rail, start + offset).key;
  }
  location.atomics = !location.staged && (rails & 1) != 0 && region.atomics_use_card();
  return location;
}

Registry::Grant VerbsService::stage(const Request& request, Processors& processors) {
  const auto [status, region, span, value] = registry_.grant(request);
  if (status != Status::kOk) return {status};
  if (request.bounce_buffer >= kBounceBuffers || span.size > kBounceBufferBytes) return {};
  std::byte* bounce_buffer = bounce_buffers(span.device)[request.bounce_buffer];
  const bool inward = request.verb == Verb::kUnstage;
  Processor& processor = processors[span.device];
  read_unguarded([&, span = span] {
    processor.copy(inward ? span.data : bounce_buffer, inward ? bounce_buffer : span.data, span.size);
  });
  processor.wait();
  return {Status::kOk};
}

std::unique_ptr<tcp::RdmaService> make_service(Registry& registry, const Options& options) {
  return std::make_unique<VerbsService>(registry, options);
}

}  // namespace viceroy::memory::rdma
