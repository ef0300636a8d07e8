// Membership: how replicas join, are admitted, are suspended and are removed.
#include "protocol/lighthouse.h"

#include <set>
#include <utility>

#include "base/overloaded.h"

namespace viceroy::ft {
namespace {

// A successor counts samples with the ranges that a rank sends it. Ranges that run backwards or overflow
// would corrupt the work pool, and then fail the checks in `commit` that are meant for the lighthouse's own
// bugs.
bool within_range(const RejoinState& rejoin, std::uint64_t micro_batch) {
  constexpr std::uint64_t kMostSamples = std::uint64_t{1} << 62;
  const auto valid_samples = [](const Range& range) {
    return range.first < range.end && range.end <= kMostSamples;
  };
  const auto valid_work = [&](const Range& range) {
    return range.first == range.end || (range.first < range.end && range.end <= kMostSamples / micro_batch);
  };
  return std::ranges::all_of(rejoin.last.ledger, valid_samples) &&
         std::ranges::all_of(rejoin.work, valid_work);
}

}  // namespace

bool Lighthouse::Replica::ready_at(const CommitId& commit_id) const {
  return std::ranges::all_of(ranks, [&](const auto& entry) {
    return entry.second.ready && entry.second.ready->commit_id == commit_id;
  });
}

// Ranks that already have the state from an earlier try do not ask again, and must not keep the others out.
bool Lighthouse::Replica::asks(const CommitId& commit_id) const {
  return lag() == Lag::kScript && std::ranges::all_of(ranks, [&](const auto& entry) {
           const Rank& rank = entry.second;
           return rank.heartbeat.lag == Lag::kScript || (rank.ready && rank.ready->commit_id == commit_id);
         });
}

Time Lighthouse::Replica::heard() const {
  Time oldest = Time::max();
  for (const auto& [index, rank] : ranks) oldest = std::min(oldest, rank.heard);
  return oldest;
}

std::vector<LinkId> Lighthouse::Replica::links() const {
  std::vector<LinkId> all;
  all.reserve(ranks.size());
  for (const auto& [index, rank] : ranks) all.push_back(rank.link);
  return all;
}

std::vector<memory::Sketch> Lighthouse::Replica::inputs() const {
  std::vector<memory::Sketch> all;
  all.reserve(ranks.size());
  for (const auto& [index, rank] : ranks) all.push_back(rank.vote.contribution.input);
  return all;
}

Lighthouse::Lighthouse(LighthouseOptions options, Time now)
    : options_(std::move(options)),
      now_(now),
      phase_(options_.successor ? Phase::kRebuilding : Phase::kNoInitialState),
      phase_began_(now),
      wanted_(options_.replicas),
      last_tick_(now),
      last_(options_.successor.value_or(Record())),
      logged_(committed().round),
      epoch_(std::uint64_t{options_.term} << kTermShift) {}

// Every public call ends here, so that an attempt starts as soon as one can.
Effects Lighthouse::take_effects() {
  while (std::exchange(unsettled_, false)) phase_ == Phase::kRebuilding ? rebuild() : advance();
  VICEROY_CHECK(logged_ <= committed().round);
  // A replaced lighthouse goes mute. Ranks move to the successor one by one, and when the first one's link
  // closes, this one would otherwise dismiss the siblings that have yet to move.
  if (superseded_) effects_.clear();
  return std::exchange(effects_, {});
}

void Lighthouse::tell(const Replica& replica, FromLighthouse message) {
  effects_.emplace_back(Send{replica.links(), std::move(message)});
}

Effects Lighthouse::receive(LinkId link, const ToLighthouse& message, Time now) {
  now_ = now;
  const auto found = links_.find(link);
  if (found == links_.end()) {
    // Whatever else comes on an unknown link was sent by a replica that has since been removed.
    if (const auto* request = std::get_if<Join>(&message)) join(link, *request);
    return take_effects();
  }
  Replica& replica = *found->second.first;
  Rank& rank = *found->second.second;
  rank.heard = now;
  std::visit(Overloaded{
                 [](const Join&) {},
                 [&](const Heartbeat& heartbeat) { on_heartbeat(replica, rank, heartbeat); },
                 [&](const Vote& cast) { vote(replica, rank, cast); },
                 [&](const Ready& report) { ready(replica, rank, report); },
                 [&](const Saved& saved) {
                   replica.saved = saved;
                   pass_on_saved(replica);
                 },
                 [&](const Missed&) {
                   if (replica.membership == Membership::kInvited) suspend(replica);
                 },
                 [&](const Unreachable& report) { replica.suspected.insert(report.peer); },
                 [&](const Probed& probed) { on_probed(replica, rank, probed); },
                 [&](const Fallback& fallback) {
                   rank.fallback = fallback;
                   unsettled_ = true;
                 },
                 [&](const SnapshotAnswer& answer) {
                   rank.snapshot = answer;
                   unsettled_ = true;
                 },
                 [&](const Mismatch& mismatch) { disagree(mismatch); },
                 [&](const Audited& audited) {
                   rank.audited = audited;
                   unsettled_ = true;
                 },
                 [&](const Doubt& report) { doubt(replica, report); },
                 [&](const Superseded&) { superseded_ = true; },
                 [&](const Resign&) { replica.resigns = unsettled_ = true; },
                 [&](const Shrink& request) {
                   if (request.round == committed().round + 1) shrink();
                 },
                 [&](const Leave&) {
                   const bool released = replica.membership == Membership::kReleased;
                   // Rank 0 may still have a checkpoint to report, so the replica stays until that one
                   // leaves.
                   if (released && rank.join.rank != 0) return void(links_.erase(link));
                   const bool done = finished() || spec_->external_loop;
                   // When the last holder leaves by choice, as in an early stop, nothing is to be restored.
                   const auto holds = [](const auto& entry) { return entry.second.admitted(); };
                   left_when_done_ |=
                       replica.admitted() && (done || std::ranges::count_if(replicas_, holds) == 1);
                   effects_.emplace_back(Left{replica.id, replica.incarnation});
                   done_with_[replica.id] = {replica.incarnation, spec_->start};
                   remove(replica, {"one of its ranks left the job", done || released});
                 },
             },
             message);
  return take_effects();
}

Effects Lighthouse::closed(LinkId link, Time now) {
  now_ = now;
  if (const auto found = links_.find(link); found != links_.end()) {
    const auto [replica, rank] = found->second;
    evict(*replica, "the link to rank " + std::to_string(rank->join.rank) + " closed", false);
  }
  return take_effects();
}

Effects Lighthouse::declare_dead(ReplicaId replica, std::uint64_t incarnation, Time now) {
  now_ = now;
  lowest_incarnation_[replica] = std::max(lowest_incarnation_[replica], incarnation + 1);
  if (const auto found = replicas_.find(replica);
      found != replicas_.end() && found->second.incarnation <= incarnation) {
    evict(found->second, "its supervisor declared it dead", false);
  }
  if (!replicas_.contains(replica)) missing_.erase(replica);
  if (const auto found = done_with_.find(replica);
      found != done_with_.end() && found->second.first <= incarnation)
    done_with_.erase(found);
  unsettled_ = true;
  return take_effects();
}

Effects Lighthouse::logged(std::uint64_t round, std::uint64_t epoch, Time now) {
  now_ = now;
  if (epoch < rollback_point_.epoch) return {};  // The job has since gone back, and that round was abandoned.
  logged_ = std::clamp(round, logged_, committed().round);
  while (!unlogged_.empty() && unlogged_.front().commit_id.round <= logged_) unlogged_.pop_front();
  unsettled_ = true;
  return take_effects();
}

Effects Lighthouse::scale(std::uint32_t replicas, Time now) {
  now_ = now;
  wanted_ = std::max(replicas, options_.min_replicas);
  unsettled_ = true;
  return take_effects();
}

Effects Lighthouse::release(std::optional<ReplicaId> replica, Time now) {
  now_ = now;
  if (!replica && phase_ == Phase::kOver) effects_.emplace_back(Lost{committed().step});
  stopping_ |= !replica;
  for (auto& [id, each] : replicas_) each.resigns |= stopping_ || id == replica;
  unsettled_ = true;
  return take_effects();
}

std::optional<std::string> Lighthouse::refusal_reason(const Join& join) const {
  if (join.job != options_.job) return "this lighthouse serves another job";
  if (join.rank >= join.ranks) return "its rank is out of range";
  if (!join.spec.steps || !join.spec.micro_batches || !join.spec.micro_batch) return "it has no work to do";
  if (join.rejoin && !within_range(*join.rejoin, join.spec.micro_batch))
    return "the samples in its history are out of range";
  if (join.spec.external_loop && (options_.must_save || !origin_.empty()))
    return "a script with a Manager saves and loads its own checkpoints, so the job cannot";
  if (const auto fence = lowest_incarnation_.find(join.replica);
      fence != lowest_incarnation_.end() && join.incarnation < fence->second && !goes_on(join)) {
    return "this incarnation of the replica has ended";
  }
  if (join.spec.start != current_start()) {
    if (join.spec.start < current_start() || join.spec.start >= committed().step) return {};
    return "it left the script's last job after step " + std::to_string(join.spec.start) +
           ", and the other replicas went on with it";
  }
  if (const auto found = replicas_.find(join.replica); found != replicas_.end() &&
                                                       found->second.incarnation == join.incarnation &&
                                                       found->second.ranks.contains(join.rank)) {
    return "this rank of the replica has joined already";
  }
  if (spec_ && *spec_ != join.spec)
    return "its steps, batch sizes, sync interval or min_replica_size differ from the job's";
  if (spec_ && ranks_ != join.ranks) return "the job's replicas have " + std::to_string(ranks_) + " ranks";
  if (const auto layout = layouts_.find(join.rank);
      layout != layouts_.end() && layout->second != join.layout) {
    return "its tensors' names, shapes, types or sharding, or its settings, differ from the job's";
  }
  return {};
}

void Lighthouse::join(LinkId link, const Join& join) {
  if (const auto reason = refusal_reason(join); reason || join.spec.start < current_start()) {
    const Dismissed late{"the script has gone on to a later job", true, current_start(),
                         options_.staging_dir};
    effects_.emplace_back(Send{{link}, reason ? Dismissed{*reason} : late});
    effects_.emplace_back(Close{link});
    return;
  }
  if (join.spec.start > current_start()) {
    // The joiner has left the present job, but others still train on it. It is turned away without a
    // dismissal, and so connects again at once. By then the others have left too, or have committed a step
    // without it.
    if (is_in_loop(join)) {
      effects_.emplace_back(Send{{link}, HeartbeatReply{}});
      effects_.emplace_back(Close{link});
      return;
    }
    begin_job(join.spec);
  }
  if (const auto old = replicas_.find(join.replica);
      old != replicas_.end() && old->second.incarnation < join.incarnation) {
    evict(old->second, "a newer incarnation joined", false);
    // The old incarnation may have been the last holder. That must be found before the new one is welcomed.
    effects_ = take_effects();
  }
  // A supervisor starts a new incarnation only when the old one has ended, so no successor can go on from
  // that.
  if (!join.rejoin) missing_.erase(join.replica);
  spec_ = join.spec;
  ranks_ = join.ranks;
  layouts_[join.rank] = join.layout;
  names_ = join.names;
  lowest_incarnation_[join.replica] = join.incarnation;
  Replica& replica = replicas_[join.replica];
  replica.id = join.replica;
  replica.incarnation = join.incarnation;
  replica.joined = replica.since = replica.advanced = now_;
  replica.resigns |= stopping_;
  links_[link] = {&replica, &(replica.ranks[join.rank] = {.link = link, .join = join, .heard = now_})};
  greet(replica);
}

void Lighthouse::greet_all() {
  for (auto next = replicas_.begin(); next != replicas_.end();) greet(next++->second);
  unsettled_ = true;
}

// Welcomes a replica once all its ranks have joined. The first one's initial state starts the chain, and a
// later one with the same digest needs no heal.
void Lighthouse::greet(Replica& replica) {
  if (replica.membership != Membership::kJoining || replica.ranks.size() < ranks_) return;
  unsettled_ = true;
  if (phase_ == Phase::kRebuilding || phase_ == Phase::kLost) return;
  if (phase_ == Phase::kOver) {
    return remove(replica, ending("no replica holds step " + std::to_string(committed().step) + " any more"));
  }
  // Its other ranks may never have been asked, and this one would wait for them for ever.
  if (std::ranges::any_of(replica.ranks, [](const auto& entry) { return entry.second.join.restoring; }))
    return evict(replica, "the lighthouse was replaced while it loaded a snapshot", true);
  std::optional<std::uint64_t> digest = 0;
  for (const auto& [index, rank] : replica.ranks) {
    if (rank.join.rejoin) {
      if (take_back(replica)) resume(replica, false);
      return;
    }
    const auto& own = rank.join.digest;
    digest = digest && own ? std::optional(chain_of(*digest, {.epoch = *own})) : std::nullopt;
  }
  if (phase_ == Phase::kRestoring) return ask_for_snapshot(replica);
  if (phase_ == Phase::kNoInitialState) {
    if (!digest) return evict(replica, "it has no initial state, and there is none to copy", true);
    start_chain(*digest);
  }
  welcome(replica, !origin_.empty() || (last_.initial() && digest == committed().chain));
}

void Lighthouse::welcome(Replica& replica, bool holds_state) {
  replica.membership = Membership::kHealing;
  replica.initial_holder = replica.has_held = holds_state;
  replica.kept = holds_state ? std::optional(committed()) : std::nullopt;
  replica.since = replica.advanced = now_;
  replica.discarded.clear();
  replica.saved.reset();
  replica.writing.reset();
  replica.trusted_from = replica.voted_on = 0;
  for (auto& [index, rank] : replica.ranks) rank.ready.reset();
  if (!holds_state) effects_.emplace_back(Healing{replica.id});
  const auto in_ms = [](Duration time) {
    return static_cast<std::uint64_t>(time / std::chrono::milliseconds(1));
  };
  // The timeout for reads is well above that for absence. So a frozen replica is suspended for its silence
  // before its peers' reads fail, which would look like a broken path.
  tell(replica, Welcome{.last = last_,
                        .unlogged = {unlogged_.begin(), unlogged_.end()},
                        .holds_state = holds_state,
                        .checkpoint = origin_,
                        .staging_dir = options_.staging_dir,
                        .patience_ms = in_ms(std::max(options_.step_timeout, 2 * options_.silence_timeout)),
                        .read_timeout_ms = in_ms(3 * options_.absence_timeout),
                        .rollback_point = rollback_point_,
                        .saves_last = options_.saves_last,
                        .replicas = wanted_});
  if (!epoch_outdated_) send_view({&replica});
  if (!holds_state) probe_paths_of(replica);
}

void Lighthouse::on_heartbeat(Replica& replica, Rank& rank, const Heartbeat& heartbeat) {
  const bool advanced = heartbeat.progress > rank.heartbeat.progress;
  if (advanced || heartbeat.loading) replica.advanced = now_;
  if (heartbeat.debugged || heartbeat.outside) replica.excused = now_;
  if ((advanced || heartbeat.debugged || heartbeat.outside) && replica.in_epoch()) round_advanced_ = now_;
  unsettled_ |= heartbeat.lag == Lag::kScript && rank.heartbeat.lag != Lag::kScript;
  rank.heartbeat = heartbeat;
  effects_.emplace_back(Send{{rank.link}, HeartbeatReply{heal_paused(replica)}});
}

void Lighthouse::ready(Replica& replica, Rank& rank, const Ready& ready) {
  if (!replica.follows() || replica.admitted() || ready.heal != replica.heal) return;
  rank.ready = ready;
  replica.cold = ready.cold;
  replica.has_held |= replica.ready_at(ready.commit_id);
  if (!replica.ready_at(committed())) return;
  missing_.erase(replica.id);
  replica.advanced = now_;
  unsettled_ = true;
  if (replica.membership != Membership::kInvited) return;
  admit(replica);
  if (running_) send_attempt(replica);
}

void Lighthouse::heal_again(Replica& replica) {
  if (replica.in_epoch()) suspend(replica);
  replica.initial_holder = replica.has_held = false;
  replica.kept.reset();
  for (auto& [index, rank] : replica.ranks) rank.ready.reset();
  tell(replica, HealAgain{++replica.heal});
  unsettled_ = true;
}

void Lighthouse::invite(Replica& replica) {
  replica.membership = Membership::kInvited;
  replica.newcomer = phase_ == Phase::kTraining;
  replica.heals_on_entry |= !replica.ready_at(committed());
  replica.standby.reset();
  replica.advanced = now_;
  epoch_outdated_ = true;
}

void Lighthouse::admit(Replica& replica) {
  // A replica gets work only when all its ranks hold the last commit.
  VICEROY_CHECK(replica.ready_at(committed()));
  replica.membership = Membership::kAdmitted;
  replica.has_held = true;
  reliability_.try_emplace(replica.id, committed().step);
  end_wait(replica);
  tell(replica, Admitted{});
  if (std::exchange(replica.initial_holder, false)) return;
  Healed healed{replica.id, committed().step, {}, 0, now_ - replica.since, std::exchange(replica.waited, {})};
  std::set<ReplicaId> donors;
  for (const auto& [index, rank] : replica.ranks) {
    donors.insert(rank.ready->donors.begin(), rank.ready->donors.end());
    healed.bytes += rank.ready->bytes;
  }
  healed.donors.assign(donors.begin(), donors.end());
  effects_.emplace_back(std::move(healed));
}

// Returns the replica's work to the pool, and ends the attempt. Only an admitted replica has been told of its
// work, so only that one needs a kDiscard.
void Lighthouse::discard(Replica& replica) {
  if (replica.admitted()) replica.discarded = joined(joined(replica.discarded, replica.batches), {kDiscard});
  if (!replica.batches.empty()) pool_->give_back(std::exchange(replica.batches, {}));
  running_ = false;
  unsettled_ = true;
}

void Lighthouse::suspend(Replica& replica) {
  discard(replica);
  end_wait(replica);
  path_test_.reset();  // The failed read that began the test may have had the same cause.
  if (replica.admitted()) {
    tell(replica, Suspended{committed().round + 1, replica.discarded});
    for (auto& [index, rank] : replica.ranks) rank.ready.reset();
    replica.kept = committed();
    replica.since = now_;
  }
  replica.membership = Membership::kHealing;
  epoch_outdated_ = true;
}

void Lighthouse::shrink() {
  shrunk_round_ = committed().round + 1;
  for (auto& [id, replica] : replicas_) {
    if (replica.membership == Membership::kInvited) suspend(replica);
  }
}

void Lighthouse::release_resigned() {
  VICEROY_CHECK(!running_);
  for (auto& [id, replica] : replicas_) {
    if (!replica.resigns || !replica.follows()) continue;
    left_when_done_ |= finished() && replica.admitted();
    if (replica.in_epoch()) suspend(replica);
    replica.membership = Membership::kReleased;
    replica.advanced = now_;
    pass_on_saved(replica);
    tell(replica, Released{error_});
  }
}

void Lighthouse::evict(Replica& replica, const std::string& reason, bool alive) {
  if (replica.has_held || phase_ == Phase::kRebuilding) miss(replica.id);
  effects_.emplace_back(Evicted{replica.id, replica.incarnation, reason, alive});
  remove(replica, {reason});
}

void Lighthouse::remove(Replica& replica, const Dismissed& notice) {
  if (replica.in_epoch()) {
    discard(replica);
    epoch_outdated_ = true;
    // The failures may have been the fault of the replica that is removed.
    for (auto& [id, other] : replicas_) other.read_failures = 0;
    path_test_.reset();
  }
  abandon_save(replica);
  tell(replica, notice);
  for (const LinkId link : replica.links()) {
    effects_.emplace_back(Close{link});
    links_.erase(link);
  }
  const ReplicaId id = replica.id;
  if (notice.job_done) done_with_[id] = {replica.incarnation, spec_->start};
  lowest_incarnation_[id] = std::max(lowest_incarnation_[id], replica.incarnation + 1);
  replicas_.erase(id);
  forget_paths_of(id);
  unsettled_ = true;
}

// Starts a new epoch with the present members.
void Lighthouse::announce() {
  // An attempt has one membership from its start to its commit.
  VICEROY_CHECK(!running_);
  ++epoch_;
  epoch_outdated_ = false;
  query_began_.reset();
  std::vector<const Replica*> receivers;
  for (const auto& [id, replica] : replicas_) {
    if (replica.follows()) receivers.push_back(&replica);
  }
  send_view(receivers);
}

void Lighthouse::send_view(const std::vector<const Replica*>& receivers) {
  for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
    View view{epoch_};
    for (const auto& [id, replica] : replicas_) {
      if (replica.in_epoch())
        view.peers.push_back({id, replica.ranks.at(rank).join.address, replica.incarnation,
                              !replica.admitted(), replica.heals_on_entry, replica.newcomer});
    }
    std::vector<LinkId> links;
    links.reserve(receivers.size());
    for (const Replica* receiver : receivers) links.push_back(receiver->ranks.at(rank).link);
    effects_.emplace_back(Send{std::move(links), std::move(view)});
  }
}

}  // namespace viceroy::ft
