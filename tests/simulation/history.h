// The simulation's oracle: it checks the commits, the log and the state behind them against what they must
// be.
#pragma once

#include <map>

#include "model.h"
#include "protocol/pool.h"

namespace viceroy::simulation {

// What a rank has put into a round.
struct Part {
  Model model;  // The state that it was computed from.
  Words sum;
  bool poisoned = false;
  bool flipped = false;
  bool odd = false;  // Its calls were not the others'.
};

class History {
 public:
  History(const Scenario& scenario, const ft::JobSpec& spec);

  void on_view(const ft::View& view);
  // As any lighthouse makes it. `parts` has each contributor's, by rank.
  void commit(const ft::Record& record, const std::vector<std::vector<const Part*>>& parts);
  // These are what the manager hears.
  void log(const ft::Record& record);
  void roll_back(const ft::Record& record);

  ft::Record last() const { return log_.empty() ? initial_.record : log_.back(); }
  std::vector<ft::EpochEnd> epoch_ends() const;  // As the log has them.
  bool knows(const ft::CommitId& commit_id) const { return states_.contains(commit_id.chain); }
  bool logged(const ft::CommitId& commit_id) const {
    return commit_id.round <= log_.size() && log_[commit_id.round - 1].commit_id == commit_id;
  }
  const ft::Record& record(const ft::CommitId& commit_id) const { return state(commit_id).record; }
  const Model& model(const ft::CommitId& commit_id, std::uint32_t rank) const {
    return state(commit_id).models[rank];
  }
  const Words& gradient(const ft::CommitId& commit_id, std::uint32_t rank) const {
    return state(commit_id).gradients[rank];
  }

  // A replica's state has gone wrong unseen. If it outlives the others, that state becomes the job's.
  bool miscomputed = false;  // Some gradients are wrong in a way that only a second computation shows.
  bool drifted = false;
  bool flipped = false;  // In some rank's weights.

 private:
  struct State {
    ft::Record record;
    std::vector<Model> models;
    std::vector<Words> gradients;
  };
  const State& state(const ft::CommitId& commit_id) const {
    return commit_id.round ? states_.at(commit_id.chain) : initial_;
  }
  const State& state_before(const ft::Record& record) const;

  const Scenario& scenario_;
  const ft::JobSpec spec_;
  State initial_;
  std::map<std::uint64_t, State> states_;  // By chain.
  std::vector<ft::Record> log_;
  std::map<std::uint64_t, std::uint64_t> last_rounds_;  // By epoch.
  std::map<std::uint64_t, std::uint64_t> epochs_;
};

}  // namespace viceroy::simulation
