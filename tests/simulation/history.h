// The simulation's judge: what the commits, the log and the state behind them must look like.
#pragma once

#include <map>

#include "model.h"
#include "quorum/pool.h"

namespace viceroy::simulation {

// What a rank has put into a round.
struct Part {
  Model model;  // That it was made with.
  Words sum;
  bool poisoned = false;
  bool flipped = false;
  bool odd = false;  // Its calls were not the others'.
};

class History {
 public:
  History(const Scenario& scenario, const quorum::Course& course);

  void on_view(const quorum::View& view);
  // As any lighthouse makes it. `parts` has each contributor's, by rank.
  void commit(const quorum::Record& record, const std::vector<std::vector<const Part*>>& parts);
  // These are what the manager hears.
  void log(const quorum::Record& record);
  void roll_back(const quorum::Record& record);

  quorum::Record last() const { return log_.empty() ? quorum::Record() : log_.back(); }
  bool knows(const quorum::Head& head) const { return states_.contains(head.chain); }
  bool logged(const quorum::Head& head) const {
    return head.round <= log_.size() && log_[head.round - 1].head == head;
  }
  const quorum::Record& record(const quorum::Head& head) const { return state(head).record; }
  const Model& model(const quorum::Head& head, std::uint32_t rank) const { return state(head).models[rank]; }
  const Words& gradient(const quorum::Head& head, std::uint32_t rank) const {
    return state(head).gradients[rank];
  }

  // A replica's state has gone wrong unseen. If it outlives the others, that state becomes the job's.
  bool miscomputed = false;  // Some gradients are wrong in a way that only a second computation shows.
  bool drifted = false;

 private:
  struct State {
    quorum::Record record;
    std::vector<Model> models;
    std::vector<Words> gradients;
  };
  const State& state(const quorum::Head& head) const {
    return head.round ? states_.at(head.chain) : initial_;
  }
  const State& state_before(const quorum::Record& record) const;

  const Scenario& scenario_;
  const quorum::Course course_;
  State initial_;
  std::map<std::uint64_t, State> states_;  // By chain.
  std::vector<quorum::Record> log_;
  std::map<std::uint64_t, std::uint64_t> epochs_;
};

}  // namespace viceroy::simulation
