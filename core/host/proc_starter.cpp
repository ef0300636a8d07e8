#include "host/proc_starter.h"

#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <set>
#include <system_error>

#include "host/process.h"
#include "net/socket.h"

namespace viceroy::host {
namespace {

constexpr std::size_t kMaxServers = 8;
constexpr std::size_t kMaxForksInFlight = 8;

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return text.starts_with(prefix); });
}

// Whether a variable gives a process's rank or devices, and so differs between the procs of one mesh.
bool is_placement(std::string_view variable) {
  return variable.substr(0, variable.find('=')).ends_with("_VISIBLE_DEVICES") ||
         starts_with_any(variable, {"RANK=", "LOCAL_RANK=", "WORLD_SIZE=", "LOCAL_WORLD_SIZE=",
                                    "MASTER_ADDR=", "MASTER_PORT=", "NCCL_", "GLOO_"});
}

// Whether procs with different values of this variable need different fork servers. The interpreter reads few
// variables as it starts. A preloaded module may have read any, but seldom those of placement, and importing
// torch sets some itself.
bool shapes_server(std::string_view variable, bool preloads) {
  if (!preloads) return starts_with_any(variable, {"PYTHON", "LD_", "MALLOC_", "GLIBC_", "LANG", "LC_"});
  return !is_placement(variable) &&
         !starts_with_any(variable, {"PWD=", "OLDPWD=", "PYTEST_CURRENT_TEST=", "KMP_DUPLICATE_LIB_OK=",
                                     "KMP_INIT_AT_FORK=", "TORCHINDUCTOR_CACHE_DIR="});
}

std::set<std::string> placement(const Strings& env, const Strings& names) {
  std::set<std::string> found;
  for (const std::string& variable : env) {
    if (is_placement(variable) && std::ranges::count(names, variable.substr(0, variable.find('='))) > 0)
      found.insert(variable);
  }
  return found;
}

std::string key_of(const Launch& launch) {
  const bool preloads = !launch.preload.empty();
  Strings env = *launch.env;
  std::erase_if(env, [&](const std::string& variable) { return !shapes_server(variable, preloads); });
  std::ranges::sort(env);
  return wire::encode(std::vector{launch.command, launch.preload, env, preloads ? launch.path : Strings()});
}

}  // namespace

ProcStarter::ProcStarter(net::Loop& loop, Strings command, Strings path)
    : loop_(loop),
      command_(std::move(command)),
      path_(std::move(path)),
      can_fork_(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0) {}

Launch ProcStarter::complete(Launch launch) {
  if (launch.command.empty() && launch.path.empty()) launch.path = path_;
  if (launch.command.empty()) launch.command = command_;
  if (!launch.env) launch.env = environment();
  for (std::string& extra : std::exchange(launch.extra_env, {})) {
    const std::string name = extra.substr(0, extra.find('=') + 1);
    std::erase_if(*launch.env, [&](const std::string& variable) { return variable.starts_with(name); });
    launch.env->push_back(std::move(extra));
  }
  launch.fresh = launch.fresh || !can_fork_;
  if (launch.preload_if_warm && (launch.fresh || server_for(launch).state != Server::State::ready)) {
    launch.preload.clear();
  }
  return launch;
}

void ProcStarter::start(const std::shared_ptr<const Launch>& launch, Started started) {
  submit({launch, std::move(started)});
}

void ProcStarter::submit(Request request) {
  // After two servers have died with this request, start a fresh interpreter. That either works or reports
  // the error.
  if (request.launch->fresh || request.attempts++ == 2) return start_fresh(request);
  Server& server = server_for(*request.launch);
  server.waiting.push_back(std::move(request));
  feed(server);
}

ProcStarter::Server& ProcStarter::server_for(const Launch& launch) {
  std::string key = key_of(launch);
  const auto found = std::ranges::find(servers_, key, &Server::key);
  if (found != servers_.end()) {
    servers_.splice(servers_.begin(), servers_, found);
    return *found;
  }
  if (servers_.size() >= kMaxServers && servers_.back().waiting.empty() && servers_.back().sent.empty()) {
    retire(servers_.back());
  }
  Server& server = servers_.emplace_front(Server{.key = std::move(key), .env = *launch.env});
  try {
    auto [ours, theirs] = net::socket_pair();
    server.pid = execute(launch, "server", theirs.get());
    server.link = net::Link::adopt(loop_, std::move(ours));
  } catch (const std::system_error&) {
    // Its procs start as fresh interpreters, and each reports the error.
    server.state = Server::State::unfit;
    return server;
  }
  server.link->send(wire::encode(Assignment{.launch = launch}));
  server.link->start({[this, &server](std::string_view frame) { on_frame(server, frame); },
                      [this, &server](const std::string&) { retire(server); }});
  return server;
}

void ProcStarter::feed(Server& server) {
  while (server.state != Server::State::importing && !server.waiting.empty() &&
         server.sent.size() < kMaxForksInFlight) {
    Request request = std::move(server.waiting.front());
    server.waiting.pop_front();
    if (server.state == Server::State::unfit ||
        placement(*request.launch->env, server.read) != placement(server.env, server.read)) {
      start_fresh(request);
      continue;
    }
    try {
      auto [ours, theirs] = net::socket_pair();
      request.socket = std::move(ours);
      server.link->send({.attached = std::make_shared<Fd>(std::move(theirs))});
      server.sent.push_back(std::move(request));
    } catch (const std::system_error& error) {
      request.started(0, {}, error.what());
    }
  }
}

void ProcStarter::on_frame(Server& server, std::string_view frame) {
  if (server.state == Server::State::importing) {
    const auto read = wire::decode<std::optional<Strings>>(frame);
    server.read = read.value_or(Strings());
    server.state = read ? Server::State::ready : Server::State::unfit;
    if (server.state == Server::State::unfit) server.link->close();
    return feed(server);
  }
  const auto pid = wire::decode<std::int32_t>(frame);
  if (server.sent.empty()) throw Malformed("a fork that nobody asked for");
  Request request = std::move(server.sent.front());
  server.sent.pop_front();
  feed(server);
  request.started(std::max(pid, 0), std::move(request.socket), "the system refused to fork");
}

void ProcStarter::retire(Server& server) {
  if (server.pid != 0) kill(server.pid, SIGKILL);
  if (server.link) server.link->close();
  std::deque<Request> requests = std::move(server.sent);
  std::ranges::move(server.waiting, std::back_inserter(requests));
  servers_.remove_if([&](const Server& other) { return &other == &server; });
  for (Request& request : requests) {
    request.socket.reset();  // If the server had already forked for it, that process now exits.
    submit(std::move(request));
  }
}

void ProcStarter::start_fresh(const Request& request) {
  pid_t pid = 0;
  std::pair<Fd, Fd> ends;
  std::string failure;
  try {
    ends = net::socket_pair();
    pid = execute(*request.launch, "proc", ends.second.get());
  } catch (const std::system_error& error) {
    failure = error.what();
  }
  request.started(pid, std::move(ends.first), failure);
}

void ProcStarter::reaped(pid_t pid) {
  for (Server& server : servers_) {
    if (server.pid == pid) server.pid = 0;
  }
}

void ProcStarter::kill_servers() {
  for (Server& server : servers_) {
    if (server.pid != 0) kill(-server.pid, SIGKILL);
    if (server.link) server.link->close();
  }
  servers_.clear();
}

}  // namespace viceroy::host
