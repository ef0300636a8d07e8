#include "rank/lighthouse_client.h"

#include <utility>

#include "base/debugged.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;

constexpr auto kHeartbeatEvery = 100ms;
// A healer enters the epoch only after its probes, so they are polled often at first. One that is still
// unanswered after some milliseconds is on a long or broken path, where a few more do not matter.
constexpr Duration kFirstProbePause = 1ms;
constexpr Duration kLongestProbePause = 20ms;
constexpr std::chrono::milliseconds kLeastPatience = 1min;

}  // namespace

LighthouseClient::LighthouseClient(ClientOptions options, memory::Transport& transport)
    : options_(std::move(options)),
      changed_(options_.platform->make_condition()),
      voter_(options_.join.replica, options_.join.spec),
      prober_(transport),
      uplink_(options_.platform->make_uplink(options_.limits)) {
  options_.join.address = transport.address();
}

bool LighthouseClient::wait(Lock& lock, Time deadline) {
  changed_->wait_until(lock, deadline);
  return options_.platform->now() < deadline;
}

void LighthouseClient::start(std::optional<std::uint64_t> digest, Handlers handlers) {
  options_.join.digest = digest;
  handlers_ = std::move(handlers);
  connect();
  uplink_->after(kHeartbeatEvery, [this] { tick(); });
}

void LighthouseClient::connect() {
  const Lock lock(mutex_);
  linked_ = true;
  prober_.stop();  // The new lighthouse has not asked for that probe.
  uplink_->connect(options_.lighthouse, {[this](std::string_view frame) { on_frame(frame); },
                                         [this](const std::string& reason) { on_close(reason); }});
  Join join = options_.join;
  join.rejoin = voter_.rejoin_state();
  join.restoring = voter_.restoring();
  send(join);
  if (resigned_) send(Resign{});
}

void LighthouseClient::send(const ToLighthouse& message) { uplink_->send(wire::encode(message)); }

Duration LighthouseClient::unanswered() const { return unanswered_heartbeats_ * kHeartbeatEvery; }

void LighthouseClient::vote_if_due() {
  if (const auto vote = voter_.vote()) send(*vote);
}

void LighthouseClient::on_frame(std::string_view frame) {
  const auto message = wire::decode<FromLighthouse>(frame);
  const Lock lock(mutex_);
  unanswered_heartbeats_ = 0;
  last_error_.clear();
  if (const auto* reply = std::get_if<HeartbeatReply>(&message);
      reply && reply->pause_heal == voter_.heal_paused())
    return;
  if (const auto* probe = std::get_if<Probe>(&message)) {
    if (!prober_.busy()) uplink_->after({}, [this] { poll_probe({}); });
    return prober_.start(*probe, voter_.read_timeout());
  }
  voter_.receive(message);
  handlers_.on_change();
  notify();
}

// The rank dials the same address again. A successor either listens there, or has the rank redirected.
void LighthouseClient::on_close(const std::string& reason) {
  const Lock lock(mutex_);
  linked_ = false;
  last_error_ = ": " + reason;
  if (reason.starts_with("malformed")) exclude("the lighthouse refused its link" + last_error_);
  if (voter_.dismissal() || voter_.release()) return;
  uplink_->after(unanswered() < 2s ? 10ms : kHeartbeatEvery, [this] { connect(); });
}

void LighthouseClient::follow_redirection() {
  {
    const auto address = options_.platform->redirection(options_.join.job);
    const Lock lock(mutex_);
    if (!address || *address == options_.lighthouse) return;
    options_.lighthouse = *address;
    unanswered_heartbeats_ = 0;
    if (!linked_ || voter_.dismissal() || voter_.release()) return;
    send(Superseded{});
  }
  connect();
}

void LighthouseClient::poll_probe(Duration last_pause) {
  const Lock lock(mutex_);
  if (const auto outcome = prober_.poll()) send(*outcome);
  const Duration pause = std::clamp(last_pause * 5 / 4, kFirstProbePause, kLongestProbePause);
  if (prober_.busy()) uplink_->after(pause, [this, pause] { poll_probe(pause); });
}

void LighthouseClient::send_heartbeat() {
  Heartbeat heartbeat = handlers_.make_heartbeat();
  heartbeat.debugged = debugged > 0;
  send(heartbeat);
}

void LighthouseClient::tick() {
  follow_redirection();
  if (options_.resigns && *options_.resigns) resign();
  const Lock lock(mutex_);
  send_heartbeat();
  const std::chrono::milliseconds allowed(voter_.welcome() ? voter_.welcome()->patience_ms : 0);
  // Heartbeats are counted and not timed, so that a pause of this process is not blamed on the lighthouse.
  if (++unanswered_heartbeats_ * kHeartbeatEvery > std::max(allowed, kLeastPatience))
    return exclude("no lighthouse answers at " + options_.lighthouse + last_error_);
  uplink_->after(kHeartbeatEvery, [this] { tick(); });
}

void LighthouseClient::exclude(std::string reason) {
  voter_.receive(Dismissed{std::move(reason)});
  handlers_.on_change();
  notify();
}

void LighthouseClient::throw_excluded() const {
  throw Excluded("replica " + std::to_string(options_.join.replica) +
                 " is out of the job: " + voter_.dismissal()->reason);
}

void LighthouseClient::resign() {
  const Lock lock(mutex_);
  if (!std::exchange(resigned_, true)) send(Resign{});
}

void LighthouseClient::saved(const Saved& saved) {
  const Lock lock(mutex_);
  send(saved);
}

void LighthouseClient::close(bool leave) {
  if (const Lock lock(mutex_); leave) send(Leave{});
  uplink_->stop();
  const Lock lock(mutex_);
  prober_.stop();
  exclude("it has left the job");
}

}  // namespace viceroy::ft
