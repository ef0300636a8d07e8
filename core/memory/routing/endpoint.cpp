#include "memory/routing/endpoint.h"

#include <algorithm>
#include <cstdio>

#include "memory/rdma/rdma.h"
#include "memory/routing/router.h"
#include "memory/shm/protocol.h"
#include "memory/tcp/protocol.h"
#include "net/interfaces.h"
#include "verbs/cards.h"

namespace viceroy::memory {
namespace {

constexpr unsigned kMostStreams = 16;

void print_once(PathFallback fallback, const std::string& text) {
  static std::atomic<unsigned> printed = 1U << static_cast<unsigned>(PathFallback::kNoCard);
  const unsigned bit = 1U << static_cast<unsigned>(fallback);
  if ((printed.fetch_or(bit) & bit) == 0) std::fprintf(stderr, "viceroy: %s\n", text.c_str());
}

// Enough threads to fill the link, as far as the cores go: each stream has one to send and one to receive.
// Loopback and many virtual cards give no speed or too low a one, so the link's speed only raises the number.
unsigned default_streams(const Options& options) {
  constexpr unsigned kUsualStreams = 8;
  const unsigned megabits_each = options.tls && !options.plain ? 8'000 : 15'000;
  const unsigned wanted = std::max(kUsualStreams, net::link_megabits(options.host) / megabits_each);
  return std::clamp(usable_cores() / 2, 1U, std::min(wanted, kMostStreams));
}

bool uses_cards(const Options& options) {
  if (options.host.empty() && !options.shared)
    throw std::invalid_argument("that transport needs a network address");
  if (options.host.empty() || !options.verbs) return false;
  if (verbs::cards().empty() && !options.shared && !options.tcp)
    throw std::runtime_error("the verbs transport cannot be used: " + verbs::inventory().summary());
  return !verbs::cards().empty();
}

}  // namespace

Options with_defaults(Options options) {
  if (options.streams > kMostStreams)
    throw std::invalid_argument("there can be at most " + std::to_string(kMostStreams) + " TCP streams");
  if (options.streams == 0) options.streams = default_streams(options);
  if (!options.on_fallback) options.on_fallback = print_once;
  return options;
}

Endpoint::Endpoint(Options options)
    : options_(with_defaults(std::move(options))), registry_(options_.shared, uses_cards(options_)) {
  const auto open = [this](std::unique_ptr<Listener> listener) {
    address_.append(address_.empty() ? "" : " ").append(listener->address());
    registry_.add_listener(std::move(listener));
  };
  if (options_.shared) open(shm::make_listener(registry_));
  if (options_.host.empty() || (!options_.tcp && !registry_.registered_versions())) return;
  for (unsigned count = options_.tcp ? options_.streams : 1; count > 0; --count)
    open(tcp::make_listener(registry_, options_, rdma::make_service));
  if (registry_.registered_versions()) address_.append(" ").append(kVerbsWord);
}

std::unique_ptr<Reader> Endpoint::reader() { return std::make_unique<Router>(options_); }

std::size_t Endpoint::best_read_bytes() const {
  return options_.host.empty() ? Transport::best_read_bytes() : tcp::kBatchBytes;
}

std::unique_ptr<Transport> make_transport(const Options& options) {
  return std::make_unique<Endpoint>(options);
}

}  // namespace viceroy::memory
