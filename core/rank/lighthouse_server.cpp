#include "rank/lighthouse_server.h"

#include "base/overloaded.h"
#include "net/socket.h"

namespace viceroy::ft {
namespace {

constexpr auto kTickEvery = std::chrono::milliseconds(50);

LighthouseOptions checked(LighthouseOptions options) {
  if (options.min_replicas < 1 || options.min_replicas > options.replicas) {
    throw std::invalid_argument("min_replicas must be from 1 to the number of replicas");
  }
  if (std::min(options.absence_timeout, options.silence_timeout) < 10 * kTickEvery ||
      options.step_timeout <= Duration::zero()) {
    throw std::invalid_argument(
        "absence_timeout and silence_timeout must be at least 0.5 s, and step_timeout positive");
  }
  if ((options.must_save || options.saves_last) && options.staging_dir.empty())
    throw std::invalid_argument("checkpoint_every needs a folder for the checkpoints");
  return options;
}

}  // namespace

LighthouseServer::LighthouseServer(LighthouseOptions options, const std::string& address, net::Limits limits,
                                   const std::optional<Restored>& origin)
    : lighthouse_(checked(std::move(options)), net::Clock::now()) {
  if (origin) call(&Lighthouse::restore, origin);
  listener_.emplace(
      loop_, address.empty() ? net::unique_address() : address, [this](const auto& link) { accept(link); },
      std::move(limits));
  loop_.post([this] { tick(); });
}

std::vector<Event> LighthouseServer::take_events(Duration timeout) {
  std::unique_lock lock(mutex_);
  has_events_.wait_for(lock, timeout, [this] { return !events_.empty(); });
  return std::exchange(events_, {});
}

void LighthouseServer::accept(const std::shared_ptr<net::Link>& link) {
  const LinkId id = ++last_link_;
  links_[id] = link;
  link->start({[this, id](std::string_view frame) {
                 perform(lighthouse_.receive(id, wire::decode<ToLighthouse>(frame), net::Clock::now()));
               },
               [this, id](const std::string& /*reason*/) {
                 links_.erase(id);
                 perform(lighthouse_.closed(id, net::Clock::now()));
               }});
}

void LighthouseServer::tick() {
  perform(lighthouse_.tick(net::Clock::now()));
  loop_.after(kTickEvery, [this] { tick(); });
}

void LighthouseServer::perform(Effects effects) {
  bool news = false;
  for (Effect& effect : effects) {
    std::visit(Overloaded{
                   [&](const Send& send) {
                     const std::string frame = wire::encode(send.message);
                     for (const LinkId id : send.links) {
                       if (const auto link = links_.find(id); link != links_.end()) link->second->send(frame);
                     }
                   },
                   [&](const Close& close) {
                     if (const auto link = links_.extract(close.link)) link.mapped()->close();
                   },
                   [&](Event& event) {
                     const std::lock_guard lock(mutex_);
                     events_.push_back(std::move(event));
                     news = true;
                   },
               },
               effect);
  }
  // The owner is woken last, so that its work does not delay the members' messages.
  if (news) has_events_.notify_all();
}

}  // namespace viceroy::ft
