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
  // Pinned memory is used again, since to free it would wait for the whole device.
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
  std::vector<verbs::Completions> completions_;
  std::vector<verbs::Connection> connections_;
  verbs::CardSet rails_ = 0;
};

}  // namespace

CardBounceBuffers::CardBounceBuffers(int device, unsigned rights)
    : memory_(take_bounce_buffers(device)),
      registration_(memory_.get(), kBounceBuffers * kBounceBufferBytes, kHost, rights) {}

ConnectionInfo VerbsService::offer() {
  ConnectionInfo info;
  try {
    verbs::Registration* versions = registry_.registered_versions();
    if (!versions) throw std::runtime_error("it does not use verbs");
    for (std::size_t rail = 0; rail < verbs::cards().size(); ++rail) {
      const verbs::Card& card = verbs::cards()[rail];
      if (!versions->reaches(1U << rail)) throw std::runtime_error(versions->refusal());
      const verbs::Place place = versions->remote(rail, registry_.directory().versions);
      info.versions = place.address;
      info.version_keys[rail] = place.key;
      info.ends[rail] = connections_.emplace_back(card, completions_.emplace_back(card)).address();
      info.rails |= 1U << rail;
    }
  } catch (const std::runtime_error& error) {
    std::string_view(error.what()).copy(info.trouble.data(), info.trouble.size() - 1);
  }
  return info;
}

bool VerbsService::accept(const ConnectionInfo& info) {
  for (std::size_t rail = 0; rail < connections_.size(); ++rail) {
    try {
      if ((info.rails >> rail & 1) == 0) continue;
      connections_[rail].connect(info.ends[rail]);
      rails_ |= 1U << rail;
    } catch (const std::runtime_error&) {
      continue;  // The reader's probe finds it dead.
    }
  }
  return rails_ != 0;
}

CardBounceBuffers& VerbsService::bounce_buffers(int device) {
  auto& some = bounce_buffers_[device == kHost ? 0 : 1];
  return some ? *some : some.emplace(device, verbs::kRemoteRead | verbs::kRemoteWrite);
}

Location VerbsService::locate(const Region& region, const Request& request) {
  Location location{
      .size = region.span.size, .exported = region.keep_alive != nullptr, .writable = region.writable};
  if (!region.remote) return location;
  const verbs::CardSet rails =
      verbs::nearest(rails_ & static_cast<verbs::CardSet>(request.operand), region.span.device);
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
  for (std::size_t rail = 0; rail < verbs::kMostCards; ++rail) {
    if ((rails >> rail & 1) != 0) location.keys[rail] = registration->remote(rail, start).key;
  }
  location.address = reinterpret_cast<std::uint64_t>(start);
  location.rails = rails;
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
