#include "seat.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "base/site_settings.h"
#include "memory/routing/endpoint.h"
#include "net/interfaces.h"
#include "net/socket.h"

namespace viceroy::bindings {
namespace {

std::atomic<bool> terminated = false;
std::atomic<pid_t> catcher = 0;

// A forked child, such as a pool's worker, inherits this handler. It must still die of SIGTERM, or its parent
// would wait for it for ever.
void on_sigterm(int signal) {
  terminated = true;
  if (::getpid() != catcher) static_cast<void>(std::raise(signal));  // The handler has been reset.
}

}  // namespace

Seat::Seat(nb::handle seat, const ft::JobSpec& spec, std::uint64_t layout)
    : options{nb::cast<std::string>(seat.attr("lighthouse")),
              {.job = nb::cast<std::string>(seat.attr("job")),
               .replica = nb::cast<ft::ReplicaId>(seat.attr("replica")),
               .incarnation = nb::cast<std::uint64_t>(seat.attr("incarnation")),
               .rank = nb::cast<std::uint32_t>(seat.attr("rank")),
               .ranks = nb::cast<std::uint32_t>(seat.attr("ranks")),
               .spec = spec,
               .layout = layout},
              {},
              &terminated} {
  if (const nb::object network = seat.attr("network"); !network.is_none()) {
    options.limits = limits_for(nb::cast<Pems>(network.attr("credentials")));
    memory_.host = nb::cast<std::string>(network.attr("host"));
    memory_.plain = nb::cast<std::string>(network.attr("bulk")) == "plain";
    memory_.streams = nb::cast<unsigned>(network.attr("streams"));
    memory_.force(nb::cast<std::string>(network.attr("transport")));
    if (nb::cast<std::string>(network.attr("bulk")) == "tls") memory_.verbs = false;
  } else if (const char* forced = std::getenv("VICEROY_TRANSPORT"); forced && *forced) {
    memory_.force(forced);
  }
}

std::shared_ptr<void> Seat::catch_sigterm() {
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler != SIG_DFL) return nullptr;
  terminated = false;
  catcher = ::getpid();
  action.sa_handler = on_sigterm;
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  sigaction(SIGTERM, &action, nullptr);
  return {&terminated, [](void* /*flag*/) {
            struct sigaction current{};
            sigaction(SIGTERM, nullptr, &current);
            if (current.sa_handler == on_sigterm) std::signal(SIGTERM, SIG_DFL);
          }};
}

std::unique_ptr<memory::Transport> Seat::make_transport() const {
  memory::Options chosen = memory_;
  chosen.tls = options.limits.tls;
  if (!options.lighthouse.starts_with("tcp://")) {
    chosen.host.clear();
    if (!chosen.shared)
      throw std::invalid_argument("the tcp and verbs transports need a lighthouse at a tcp:// address");
  } else if (!options.limits.tls && !options.limits.open) {
    throw std::invalid_argument("a tcp:// lighthouse needs a Network");
  } else if (chosen.host.empty()) {
    const std::string interfaces = SiteSetting{nullptr, "NCCL_SOCKET_IFNAME"}.text();
    chosen.host = net::choose_address(net::interface_addresses(), interfaces,
                                      net::local_host_toward(options.lighthouse));
  }
  return memory::make_transport(chosen);
}

}  // namespace viceroy::bindings
