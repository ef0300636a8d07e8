#include "rank/delegate.h"

#include <utility>

#include "base/debugged.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;

constexpr auto kBeatEvery = 100ms;
constexpr auto kTendProbeEvery = 20ms;
constexpr std::chrono::milliseconds kLeastPatience = 1min;

}  // namespace

Delegate::Delegate(DelegateOptions options, memory::Transport& transport)
    : options_(std::move(options)),
      changed_(options_.platform->make_condition()),
      voter_(options_.join.replica, options_.join.course),
      prober_(transport),
      uplink_(options_.platform->make_uplink(options_.limits)) {
  options_.join.address = transport.address();
}

bool Delegate::wait(Lock& lock, Time deadline) {
  changed_->wait_until(lock, deadline);
  return options_.platform->now() < deadline;
}

void Delegate::start(std::optional<std::uint64_t> digest, Handlers handlers) {
  options_.join.digest = digest;
  handlers_ = std::move(handlers);
  connect();
  uplink_->after(kBeatEvery, [this] { beat(); });
}

void Delegate::connect() {
  const Lock lock(mutex_);
  linked_ = true;
  prober_.stop();  // It was another lighthouse's.
  uplink_->connect(options_.lighthouse, {[this](std::string_view frame) { on_frame(frame); },
                                         [this](const std::string& reason) { on_close(reason); }});
  Join join = options_.join;
  join.past = voter_.past();
  send(join);
  if (resigned_) send(Resign{});
}

void Delegate::send(const ToLighthouse& message) { uplink_->send(wire::encode(message)); }

Duration Delegate::unanswered() const { return unanswered_beats_ * kBeatEvery; }

void Delegate::vote_if_due() {
  if (const auto vote = voter_.vote()) send(*vote);
}

void Delegate::on_frame(std::string_view frame) {
  const auto message = wire::decode<FromLighthouse>(frame);
  const Lock lock(mutex_);
  unanswered_beats_ = 0;
  last_error_.clear();
  if (const auto* reply = std::get_if<BeatReply>(&message); reply && reply->rest == voter_.resting()) return;
  if (const auto* probe = std::get_if<Probe>(&message)) {
    if (!prober_.busy()) uplink_->after({}, [this] { tend_probe(); });
    return prober_.start(*probe, voter_.read_timeout());
  }
  voter_.receive(message);
  handlers_.on_change();
  notify();
}

// A successor listens at the same address, which it can only once the old one is gone, or redirects.
void Delegate::on_close(const std::string& reason) {
  const Lock lock(mutex_);
  linked_ = false;
  last_error_ = ": " + reason;
  if (reason.starts_with("malformed")) exclude("the lighthouse refused its link" + last_error_);
  if (voter_.dismissal() || voter_.release()) return;
  uplink_->after(unanswered() < 2s ? 10ms : kBeatEvery, [this] { connect(); });
}

void Delegate::follow_redirection() {
  {
    const auto address = options_.platform->redirection(options_.join.job);
    const Lock lock(mutex_);
    if (!address || *address == options_.lighthouse) return;
    options_.lighthouse = *address;
    unanswered_beats_ = 0;
    if (!linked_ || voter_.dismissal() || voter_.release()) return;
    send(Superseded{});
  }
  connect();
}

void Delegate::tend_probe() {
  const Lock lock(mutex_);
  if (const auto outcome = prober_.poll()) send(*outcome);
  if (prober_.busy()) uplink_->after(kTendProbeEvery, [this] { tend_probe(); });
}

void Delegate::beat_now() {
  Beat pulse = handlers_.pulse();
  pulse.debugged = debugged > 0;
  send(pulse);
}

void Delegate::beat() {
  follow_redirection();
  if (options_.resigns && *options_.resigns) resign();
  const Lock lock(mutex_);
  beat_now();
  const std::chrono::milliseconds allowed(voter_.welcome() ? voter_.welcome()->patience_ms : 0);
  // Beats are counted and not timed, so that a pause of this process is not blamed on the lighthouse.
  if (++unanswered_beats_ * kBeatEvery > std::max(allowed, kLeastPatience))
    return exclude("no lighthouse answers at " + options_.lighthouse + last_error_);
  uplink_->after(kBeatEvery, [this] { beat(); });
}

void Delegate::exclude(std::string reason) {
  voter_.receive(Dismissed{std::move(reason)});
  handlers_.on_change();
  notify();
}

void Delegate::throw_excluded() const {
  throw Excluded("replica " + std::to_string(options_.join.replica) +
                 " is out of the job: " + voter_.dismissal()->reason);
}

void Delegate::resign() {
  const Lock lock(mutex_);
  if (!std::exchange(resigned_, true)) send(Resign{});
}

void Delegate::saved(const Saved& saved) {
  const Lock lock(mutex_);
  send(saved);
}

void Delegate::close(bool leave) {
  if (const Lock lock(mutex_); leave) send(Leave{});
  uplink_->stop();
  const Lock lock(mutex_);
  prober_.stop();
  exclude("it has left the job");
}

}  // namespace viceroy::ft
