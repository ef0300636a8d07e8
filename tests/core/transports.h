// Every way to reach another's memory, for tests that must hold on all.
#pragma once

#include <ostream>

#include "memory/routing/endpoint.h"
#include "net/tls.h"
#include "verbs/cards.h"

namespace viceroy::memory {

enum class Way : std::uint8_t {
  kShared,
  kSharedServed,
  kTcpOpen,
  kTcpTls,
  kTcpPlain,
  kTcpStreams,
  kVerbs,
  kVerbsStaged
};
inline constexpr Way kWays[] = {Way::kShared,   Way::kSharedServed, Way::kTcpOpen, Way::kTcpTls,
                                Way::kTcpPlain, Way::kTcpStreams,   Way::kVerbs,   Way::kVerbsStaged};

inline std::ostream& operator<<(std::ostream& out, Way way) {
  constexpr const char* kNames[] = {"Shared",   "SharedServed", "TcpOpen", "TcpTls",
                                    "TcpPlain", "TcpStreams",   "Verbs",   "VerbsStaged"};
  return out << kNames[static_cast<int>(way)];
}

// Null in a build without TLS.
inline std::shared_ptr<const net::TlsContext> new_job() try {
  return std::make_shared<net::TlsContext>(net::make_credentials());
} catch (const std::invalid_argument&) {
  return nullptr;
}

inline std::shared_ptr<const net::TlsContext> our_job() {
  static const auto context = new_job();
  return context;
}

inline bool is_built(Way way) {
  return way >= Way::kVerbs ? verbs::inventory().has_active_card()
                            : way < Way::kTcpTls || way == Way::kTcpStreams || our_job();
}

inline Options options_for(Way way) {
  constexpr const char* kForced[] = {"shared", "shared-staged", "tcp",   "tcp",
                                     "tcp",    "tcp",           "verbs", "verbs-staged"};
  return Options{.host = way < Way::kTcpOpen ? "" : "127.0.0.1",
                 .tls = way == Way::kTcpTls || way == Way::kTcpPlain ? our_job() : nullptr,
                 .plain = way == Way::kTcpPlain,
                 .streams = way == Way::kTcpStreams ? 3U : 1U}
      .force(kForced[static_cast<int>(way)]);
}

inline std::unique_ptr<Transport> make_transport(Way way) { return make_transport(options_for(way)); }

}  // namespace viceroy::memory
