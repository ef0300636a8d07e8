#include "history.h"

namespace viceroy::simulation {

using namespace ft;

History::History(const Scenario& scenario, const JobSpec& spec) : scenario_(scenario), spec_(spec) {
  for (std::uint32_t rank = 0; rank < scenario.ranks; ++rank) initial_.models.emplace_back(scenario, rank);
}

void History::on_view(const View& view) {
  std::uint64_t members = 0;
  for (const Peer& peer : view.peers) members = mix(members, mix(peer.replica, peer.incarnation));
  require(epochs_.try_emplace(view.epoch, members).first->second == members, "an epoch is never reused");
}

const History::State& History::state_before(const Record& record) const {
  if (record.commit_id.round == 1) return initial_;
  for (const auto& [chain, state] : states_) {
    if (state.record.commit_id.round + 1 == record.commit_id.round &&
        chain_of(chain, record) == record.commit_id.chain)
      return state;
  }
  throw Violation("each commit follows from an earlier one");
}

void History::commit(const Record& record, const std::vector<std::vector<const Part*>>& parts) {
  const bool torchft = scenario_.mode == Mode::kTorchFt;
  const State& before = state_before(record);
  require(!overlap(before.record.ledger, record.samples), "no sample is used twice");
  require(record.ledger == merged(joined(before.record.ledger, record.samples)), "the ledger balances");
  require(spec_.sync_every || record.ledger == Ranges{{0, record.commit_id.step * spec_.micro_batches}},
          "a step has its own samples");
  State state{record, before.models};
  if (torchft && record.skipped) return void(states_.emplace(record.commit_id.chain, std::move(state)));

  const Tensors tensors = synced_in(record.commit_id, scenario_);
  bool poisoned = false;
  std::uint64_t norm = 0;
  for (std::uint32_t rank = 0; rank < scenario_.ranks; ++rank) {
    Model& model = state.models[rank];
    Words total(model.weights.size()), expected(model.weights.size());
    for (const Part* part : parts[rank]) {
      require(part != nullptr, "all the named replicas have contributed");
      if (drifted && part == parts[rank][0]) model = part->model;
      require(!part->flipped && part->model == model, "no gradient comes from a wrong state");
      require(part->odd == parts[rank][0]->odd, "ranks that disagree on a collective never commit");
      std::ranges::transform(total, part->sum, total.begin(), std::plus());
      poisoned |= part->poisoned;
    }
    for (const auto& [first, end] : record.samples) {
      for (std::uint64_t batch = first; batch < end; ++batch) model.add_gradient(batch, expected);
    }
    require(torchft || total == expected || miscomputed, "the gradient is that of the named samples");
    norm += model.share_of_norm(total, scenario_.coupling, tensors);
    state.gradients.push_back(std::move(total));
  }
  require(poisoned == record.skipped, "just the steps that are not finite are skipped");
  for (std::uint32_t rank = 0; rank < scenario_.ranks && !record.skipped; ++rank)
    state.models[rank].update(state.gradients[rank], norm, scenario_.coupling, tensors);
  states_.emplace(record.commit_id.chain, std::move(state));
}

void History::log(const Record& record) {
  require(record.commit_id.round == log_.size() + 1, "each step is logged once");
  require(log_.empty() || chain_of(log_.back().commit_id.chain, record) == record.commit_id.chain,
          "there is one history");
  log_.push_back(record);
  last_rounds_[record.epoch] = record.commit_id.round;
}

void History::roll_back(const Record& record) {
  require(record.initial() || logged(record.commit_id), "the job goes back only to a logged step");
  log_.resize(record.commit_id.round);
  (log_.empty() ? initial_.record : log_.back()) = record;
  for (auto& [epoch, round] : last_rounds_) round = std::min(round, record.commit_id.round);
  last_rounds_[record.epoch] = record.commit_id.round;
}

std::vector<EpochEnd> History::epoch_ends() const {
  std::vector<EpochEnd> ends;
  ends.reserve(last_rounds_.size());
  for (const auto& [epoch, round] : last_rounds_) ends.push_back({epoch, round});
  return ends;
}

}  // namespace viceroy::simulation
