#include "trainer.h"

#include "base/overloaded.h"
#include "simulation.h"

namespace viceroy::simulation {

using namespace ft;

namespace {

constexpr auto kSlice = 1s;  // Between checks for a kill.

}  // namespace

Trainer::Trainer(Simulation& simulation, Incarnation& incarnation, std::uint32_t rank)
    : incarnation(incarnation),
      rank(rank),
      process{incarnation.host},
      simulation_(simulation),
      scenario_(simulation.scenario),
      model_(scenario_, rank),
      local_(scenario_.large_words),
      working_{model_, Words(model_.weights.size())} {
  if (scenario_.other_frozen && simulation.history.last().commit_id.round > 0)
    std::ranges::fill(model_.frozen, 7);
  if (incarnation.initialised) return;
  std::ranges::fill(model_.weights, 0);
  std::ranges::fill(model_.frozen, 0);
}

Time Trainer::now() { return simulation_.scheduler.now(); }
std::unique_ptr<Condition> Trainer::make_condition() { return simulation_.scheduler.make_condition(); }
std::unique_ptr<Thread> Trainer::start_thread(std::function<void()> body) {
  return simulation_.scheduler.start_thread(process, std::move(body));
}
std::unique_ptr<Uplink> Trainer::make_uplink(const net::Limits& /*limits*/) {
  return simulation_.make_uplink(*this);
}

void Trainer::start() {
  fiber_ = &simulation_.scheduler.start(process, [this] { main(); });
}

// A fiber may not wait inside a handler, so the clean-up comes after it.
void Trainer::main() {
  std::string cause;
  try {
    spend(scenario_.restart_time);
    scenario_.mode == Mode::kTorchFt ? run_participant() : run_member();
  } catch (const Killed&) {
    cause = "killed";
  } catch (const Violation&) {
    throw;
  } catch (const std::runtime_error& error) {
    cause = error.what();
  }
  if (member_) member_->close(cause.empty());
  if (participant_) participant_->close(cause.empty());
  snapshots_.reset();
  member_.reset();
  participant_.reset();
  simulation_.exited(*this, cause);
}

ClientOptions Trainer::seat() {
  return {
      .lighthouse = incarnation.lighthouse,
      .join = {"job", incarnation.replica, incarnation.number, rank, scenario_.ranks, "", simulation_.spec},
      .resigns = &resigns,
      .platform = this};
}

void Trainer::spend(Duration time) {
  simulation_.scheduler.sleep(time);
  if (!process.dead) simulation_.inject_process_faults(*this);
  if (process.dead) throw Killed();
}

std::uint64_t Trainer::collective(std::uint64_t operation, std::uint64_t value) {
  auto& all = incarnation.collectives;
  const std::size_t index = collectives_++;
  if (index == all.size()) all.push_back({operation});
  require(process.dead || all[index].operation == operation, "a replica's ranks do the same things in order");
  all[index].sum += value;
  if (++all[index].arrived == scenario_.ranks) {
    for (Trainer& sibling : incarnation.trainers) simulation_.scheduler.wake(*sibling.fiber_);
  }
  while (all[index].arrived < scenario_.ranks && !process.dead)
    simulation_.scheduler.wait_until(now() + kSlice);
  if (process.dead) throw Killed();
  return all[index].sum;
}

void Trainer::update(std::span<const std::uint64_t> gradient, Tensors tensors) {
  const std::uint64_t norm = collective(1, model_.share_of_norm(gradient, scenario_.coupling, tensors));
  model_.update(gradient, norm, scenario_.coupling, tensors);
  spend(scenario_.batch_time / 8);
}

// ---- The loop of ft.Job.

void Trainer::run_member() {
  const std::size_t large = 8 * model_.large_words(), all = 8 * model_.weights.size();
  MemberOptions options{.seat = seat(),
                        .initialised = incarnation.initialised,
                        .buckets = {.dtype = memory::Dtype::kInt64, .sizes = {large, all - large}},
                        .pieces = pieces(),
                        .heal_rate = simulation_.rate_for(scenario_.limited_time),
                        .backup = scenario_.backup};
  if (scenario_.fragments) options.buckets.fragments = {1, 1};
  if (scenario_.snapshots) open_snapshots();
  member_ = std::make_unique<Member>(simulation_.fabric.make_transport(process), std::move(options), nullptr);
  for (bool ended = false; !ended;) {
    const Member::Action action = member_->next(nullptr, now() + kSlice);
    if (process.dead) throw Killed();
    std::visit(Overloaded{
                   [](std::monostate) {},
                   [&](const Batch& batch) { compute(batch); },
                   [&](const FinishWork&) { finish_work(); },
                   [&](const TakeFingerprint& request) { member_->fingerprint(request.serial, nullptr); },
                   [&](const Audit& audit) { member_->answer(audit, nullptr); },
                   [&](const Discard&) {
                     working_ = {model_, Words(model_.weights.size())};
                     part_.reset();
                   },
                   [&](const Apply& commit) { apply(commit); },
                   [&](const Load& request) { load(request.snapshot); },
                   [&](const Resize& request) { resize(request.added); },
                   [&](const Restore& restore) {
                     const Model& saved =
                         simulation_.history.model(wire::decode<CommitId>(restore.checkpoint), rank);
                     model_ = saved;  // In place, since the sizes are the same.
                     declare_pieces(false);
                   },
                   [&](const SnapshotQuery& query) { load_snapshot(query); },
                   [&](const Offer&) { offer(); },
                   [&](const Save& request) {
                     require(request.commit_id == member_->applied().commit_id,
                             "a checkpoint is of the applied commit");
                     if (request.serial == 0)
                       return;  // The folder of one that has no lighthouse is not simulated.
                     if (simulation_.on_save) simulation_.on_save(*this);
                     spend(scenario_.batch_time);
                     save();
                   },
                   [&](const Finished& ending) {
                     if (ending.holds_state) finished = member_->applied().commit_id;
                     // Those that come late heal from it.
                     const Voter& voter = member_->client().voter();
                     while (finished && !voter.dismissal() && !voter.release()) spend(kSlice);
                     ended = true;
                   },
               },
               action);
  }
}

std::vector<Piece> Trainer::pieces() {
  std::vector<Piece> all = model_.pieces();
  if (scenario_.mode == Mode::kDiLoCo) all.push_back({{span_of(local_)}, Piece::Kind::kLocal});
  return all;
}

void Trainer::load(const std::string& snapshot) {
  await_snapshot();
  const bool had_it = model_.grown();
  model_.rate = std::stoul(snapshot) % 8;
  model_.age = std::stoul(snapshot) / 8;
  if (had_it != model_.grown()) std::ranges::fill(model_.late, model_.grown() ? 0xBAD : 0);
  declare_pieces(!had_it && model_.grown());
}

void Trainer::declare_pieces(bool blank) {
  if (std::exchange(declared_grown_, model_.grown()) == model_.grown()) return;
  member_->state().withdraw_local();
  member_->replace(pieces(), blank);
}

// The buckets are cut elsewhere, and the old sum is lost.
void Trainer::resize(const Ranges& added) {
  has_room_ = !added.empty();
  const std::size_t first = has_room_ ? 64 : 8 * model_.large_words();
  member_->resize(added, {first, 8 * model_.weights.size() - first}, 0);
  working_.sum.assign(working_.sum.size(), 0);
  part_.reset();
}

void Trainer::compute(const Batch& batch) {
  needs_room_ |= scenario_.mode == Mode::kStep && scenario_.grows_at &&
                 batch.id + 1 == scenario_.grows_at * scenario_.micro_batches;
  if (snapshots_) take_snapshot();
  collective(mix(2, batch.id));
  if (std::exchange(flips, false) || simulation_.inject(kFlip, 60)) {
    simulation_.history.flipped = true;
    model_.weights[1] ^= 1 + simulation_.random.below(1 << 30);
  }
  model_.add_gradient(batch.id, working_.sum);
  if (simulation_.error_of) working_.sum[3] += simulation_.error_of(incarnation, batch);
  if (!batch.counts && simulation_.inject(kWrongCheck, 10))
    working_.sum[3] += 1 + simulation_.random.below(1 << 30);
  working_.flipped |= model_.weights != offered_->weights;
  working_.poisoned |= batch.id == simulation_.bad_batch || simulation_.inject(kPoison, 60);
  if (scenario_.mode != Mode::kDiLoCo)
    std::ranges::copy(working_.sum, words_of(member_->send_buffer()).begin());
  spend(scenario_.batch_time);
  if (scenario_.mode == Mode::kDiLoCo) {
    await_snapshot();
    member_->state().withdraw_local();
    for (std::uint64_t& word : local_) word = mix(word, batch.id);
    spend(scenario_.batch_time / 8);
    member_->state().offer_local(nullptr);
  }
  part_.reset();
}

void Trainer::finish_work() {
  working_.model = model_;
  // It is asked to seal again in each new attempt, when a peer may already be reading the sum.
  if (!part_ || part_->sum != working_.sum)
    std::ranges::copy(working_.sum, words_of(member_->send_buffer()).begin());
  const bool first = !std::exchange(part_, working_);
  member_->sketch(nullptr);
  if (first && simulation_.inject(kWrongSum, 40)) {
    words_of(member_->send_buffer())[5] ^= 1 + simulation_.random.below(1 << 30);
  }
  for (const std::size_t bucket : {0, 1}) member_->release(bucket, nullptr);
  const Ranges wanted = needs_room_ && !has_room_ ? Ranges{{0, 1}} : Ranges();
  member_->finish_work({.tokens = 1, .finite = !working_.poisoned, .wanted = wanted}, nullptr);
}

void Trainer::apply(const Apply& apply) {
  const Record& record = apply.record;
  require(apply.replay == (std::ranges::count(record.replicas, incarnation.replica) == 0),
          "a replica uses its own result just when it took part");
  working_ = {model_, Words(model_.weights.size())};
  part_.reset();
  save_due_ = apply.save;
  await_snapshot();
  if (snapshots_) snapshots_->confirm(!apply.replay);
  collective(record.commit_id.chain);
  if (apply.replay) {
    const Readiness all{collective(3, !apply.readiness.whole) == 0,
                        collective(4, !apply.readiness.fetched) == 0};
    member_->agree(all);
    if (!all.fetched) return;
  }
  if (record.skipped) return;
  const Tensors tensors = synced_in(record.commit_id, scenario_);
  const auto result = words_of(member_->result());
  const std::size_t first = model_.extent(tensors.first).first,
                    end = model_.extent(tensors.second - 1).second;
  const Words& expected = simulation_.history.gradient(record.commit_id, rank);
  require(std::equal(&result[first], &result[first] + (end - first), &expected[first]),
          "every replica gets the committed gradient");
  const Words gradient(result.begin(), result.end());
  std::fill(&result[first], &result[first] + (end - first), 0);  // Clipping changes it in place.
  update(gradient, tensors);
  if (simulation_.inject(kDrift, 60)) {
    ++model_.weights[2];
    simulation_.history.drifted = true;
  }
}

void Trainer::offer() {
  const CommitId commit_id = member_->applied().commit_id;
  require(simulation_.history.drifted || model_ == simulation_.history.model(commit_id, rank),
          "a replica offers only the state of its commit");
  offered_ = model_;
  if (snapshots_) snapshots_->confirm(false);
  declare_pieces(false);
  member_->offer(std::to_string(model_.age * 8 + model_.rate), nullptr);
  member_->state().offer_local(nullptr);
  if (std::exchange(save_due_, false)) save();
}

void Trainer::save() {
  if (rank == 0) member_->client().saved({member_->applied().commit_id});
}

void Trainer::open_snapshots() {
  auto transport = simulation_.fabric.make_transport(process);
  incarnation.snapshot_addresses[rank] = transport->address();
  collective(5);
  snapshot::Options options{.rank = rank, .hosts = std::vector(scenario_.ranks, 0U), .platform = this};
  for (const auto& [index, address] : incarnation.snapshot_addresses) options.addresses.push_back(address);
  simulation_.host_memory[{process.host, rank}].open(options, simulation_.scheduler, process,
                                                     scenario_.batch_time / 50);
  snapshots_ = std::make_unique<snapshot::Snapshots>(scenario_.ranks > 1 ? std::move(transport) : nullptr,
                                                     std::move(options));
}

// At a round's first micro-batch.
void Trainer::take_snapshot() {
  const Record record = member_->applied();
  const std::pair taken(record.epoch, record.commit_id.round);
  if (std::exchange(snapshot_taken_, taken) == taken) return;
  const bool alone = record.replicas.size() <= 1;
  snapshot::Request request{.step = record.commit_id.round,
                            .branch = record.epoch,
                            .blob = wire::encode(record) + wire::encode(member_->backlog()) +
                                    std::to_string(model_.age * 8 + model_.rate),
                            .confirmed = alone,
                            .alone = alone};
  for (const memory::Span& tensor : tensors_of(pieces())) request.tensors.push_back({tensor});
  const Checksums& checksums = member_->offered_checksums();
  for (std::size_t index = 0; index < checksums.size(); ++index) {
    for (const auto& [size, sum] : checksums[index]) request.tensors[index].checks.push_back({size, sum});
  }
  snapshots_->take(std::move(request), nullptr);
  member_->set_restorable(snapshots_->last().has_value());
}

void Trainer::await_snapshot() {
  while (snapshots_ && !snapshots_->wait(now() + kSlice)) {
    if (process.dead) throw Killed();
  }
}

void Trainer::load_snapshot(const SnapshotQuery& query) {
  snapshot::Filter filter;
  filter.branches.emplace();
  for (const auto& [epoch, round] : query.history) (*filter.branches)[epoch] = round;
  const auto progress = [this] { member_->report_progress(); };
  while (const auto found = snapshots_->find(filter, progress)) {
    std::string_view blob = found->manifest.blob;
    const auto record = wire::get<Record>(blob);
    auto backlog = wire::get<Backlog>(blob);
    load(std::string(blob));
    const auto tensors = tensors_of(pieces());
    if (!snapshots_->fill(tensors, nullptr, progress) || !snapshots_->check(tensors, nullptr)) continue;
    // With one replica nothing shows that an update has gone wrong.
    require(model_ == simulation_.history.model(record.commit_id, rank) || simulation_.history.drifted,
            "a snapshot holds the state of its commit");
    return member_->answer(SnapshotAnswer{.record = record, .backlog = std::move(backlog)});
  }
  member_->answer(SnapshotAnswer{.trouble = snapshots_->cause()});
}

// ---- The loop of a TorchFT script.

// Donates and receives state until there is another answer.
template <class Ask>
auto Trainer::serve(const Ask& ask) {
  const auto tensors_of = [](Model& model) {
    return std::vector{span_of(model.frozen), span_of(model.weights), span_of(model.momentum),
                       span_of(model.counts)};
  };
  for (;;) {
    auto answer = ask(now() + kSlice);
    if (process.dead) throw Killed();
    const auto settled = Overloaded{
        [](const Pending&) { return false; },
        [&](const ExportState& export_state) {
          Model& model = export_state.received ? *room_ : model_;
          const Words description{model.rate, export_state.received ? received_step_ : step_};
          participant_->export_state(wire::encode(description), tensors_of(model), nullptr);
          return false;
        },
        [&](const Receive& receive) {
          const auto description = wire::decode<Words>(receive.description);
          const bool again = room_.has_value();
          if (!again) room_ = model_;
          room_->rate = description.at(0);
          received_step_ = description.at(1);
          participant_->receive(tensors_of(*room_), again ? Destination::kUsed : Destination::kFresh,
                                nullptr);
          return false;
        },
        [](const auto&) { return true; },
    };
    if (std::visit(settled, answer)) return answer;
  }
}

void Trainer::load_received() {
  if (!received_) return;
  participant_->loading(true);
  spend(scenario_.load_time);
  participant_->loading(false);
  model_ = *std::exchange(received_, {});
  ++loads;
}

// Two sums. With `odd`, the second is too short, or is left out.
void Trainer::sum_up(Words& gradient, bool odd) {
  const std::size_t large = model_.large_words();
  const std::size_t rest = !odd ? gradient.size() - large : step_ % 2 * Model::kSmallWords;
  for (const std::span tensor :
       {std::span(gradient).first(large), std::span(gradient).subspan(large, rest)}) {
    for (bool good = tensor.empty(); !good;) {
      const auto quorum = std::get<1>(serve([&](Time deadline) { return participant_->quorum(deadline); }));
      if (!quorum) return participant_->abort_step();
      std::ranges::copy(tensor, words_of(participant_->send_buffer()).begin());
      participant_->reduce(quorum->attempt, memory::Dtype::kInt64, tensor.size_bytes(),
                           "a sum of " + std::to_string(tensor.size()), nullptr);
      good = std::get<bool>(serve([&](Time deadline) { return participant_->reduced(deadline); }));
      if (good) std::copy_n(words_of(participant_->result()).begin(), tensor.size(), tensor.begin());
    }
  }
}

void Trainer::run_participant() {
  const bool overlapped = scenario_.seed % 2 == 0;  // TorchFT's asynchronous quorum.
  participant_ = std::make_unique<Participant>(
      ParticipantOptions{.seat = seat(),
                         .digest = incarnation.initialised,
                         .fresh_quorums = scenario_.ranks == 1 && !overlapped,
                         .buckets = {.sizes = {8 * model_.weights.size()}},
                         .make_transport = [this] { return simulation_.fabric.make_transport(process); }});
  for (;;) {
    const auto opened = serve([&](Time deadline) { return participant_->open(false, deadline); });
    if (std::holds_alternative<JobOver>(opened)) return;
    const auto& quorum = std::get<Quorum>(opened);
    if (auto room = std::exchange(room_, {}); quorum.received) {
      received_ = std::move(room);
      step_ = received_step_;
    }
    if (!overlapped) load_received();
    collective(mix(5, step_));
    Words gradient(model_.weights.size());
    if (!received_) model_.add_gradient(mix(incarnation.replica, step_), gradient);
    spend(scenario_.batch_time);
    const bool odd = simulation_.inject(kMismatch, 20) || incarnation.replica == simulation_.odd_replica;
    if (odd) std::ranges::fill(std::span(gradient).subspan(model_.large_words()), 0);
    part_ = {.model = received_.value_or(model_), .sum = gradient, .odd = odd};
    sum_up(gradient, odd);
    load_received();
    const auto decided = serve([&](Time deadline) { return participant_->decide(deadline); });
    if (std::holds_alternative<JobOver>(decided)) return;
    const auto& decision = std::get<Decision>(decided);
    collective(mix(6, decision.committed));
    if (!decision.committed) continue;
    update(gradient, {0, model_.counts.size()});
    ++step_;
  }
}

}  // namespace viceroy::simulation
