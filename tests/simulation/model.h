// One rank's state. The arithmetic is exact, so any sharing of the work gives the same bits, and any mistake
// lasts.
#pragma once

#include <numeric>
#include <span>

#include "heal/state.h"
#include "scenario.h"

namespace viceroy::simulation {

using Words = std::vector<std::uint64_t>;

inline memory::Span span_of(std::span<std::uint64_t> words) {
  return {reinterpret_cast<std::byte*>(words.data()), words.size_bytes()};
}
inline std::span<std::uint64_t> words_of(memory::Span span) {
  return {reinterpret_cast<std::uint64_t*>(span.data), span.size / sizeof(std::uint64_t)};
}
inline std::uint64_t hash_of(std::span<const std::uint64_t> words) {
  return memory::checksum(words.data(), words.size_bytes());
}

// The first of some of a model's tensors, and the end.
using Tensors = std::pair<std::size_t, std::size_t>;

struct Model {
  static constexpr std::size_t kSmallWords = 16;
  static constexpr std::size_t kSmallTensors = 3;

  Model(const Scenario& scenario, std::uint32_t rank)
      : weights(scenario.large_words + kSmallTensors * kSmallWords),
        momentum(weights.size()),
        counts(1 + kSmallTensors),
        frozen(scenario.frozen_words),
        late(kSmallWords),
        grows_at(scenario.grows_at),
        grows_apart(scenario.grows_apart) {
    std::iota(weights.begin(), weights.end(), rank);
    std::iota(frozen.begin(), frozen.end(), 7);
  }

  std::size_t large_words() const { return weights.size() - kSmallTensors * kSmallWords; }
  // The first is the large one.
  std::pair<std::size_t, std::size_t> extent(std::size_t tensor) const {
    const std::size_t end = large_words() + tensor * kSmallWords;
    return {tensor == 0 ? 0 : end - kSmallWords, end};
  }

  std::vector<ft::Piece> pieces() {
    std::vector<ft::Piece> all{{{span_of(frozen)}, ft::Piece::Kind::kFrozen}};
    for (std::size_t tensor = 0; tensor < counts.size(); ++tensor) {
      const auto [first, end] = extent(tensor);
      all.push_back({{span_of({&weights[first], end - first}), span_of({&momentum[first], end - first}),
                      span_of({&counts[tensor], 1})}});
    }
    if (grows_apart) all.emplace_back();
    if (grown()) (grows_apart ? all.back() : all[2]).tensors.push_back(span_of(late));
    return all;
  }
  bool grown() const { return grows_at && age >= grows_at; }

  void add_gradient(std::uint64_t batch, std::span<std::uint64_t> sum) const {
    const std::uint64_t seed = mix(hash_of(frozen), batch);
    for (std::size_t i = 0; i < weights.size(); ++i) sum[i] += mix(weights[i], seed);
  }

  // `norm` is what the replica's ranks share: the sum of their `share_of_norm`.
  void update(std::span<const std::uint64_t> gradient, std::uint64_t norm, Coupling coupling,
              Tensors tensors) {
    for (std::size_t tensor = tensors.first; tensor < tensors.second; ++tensor) {
      const auto [first, end] = extent(tensor);
      std::uint64_t factor = mix(norm + rate, ++counts[tensor]);
      if (coupling == Coupling::kTensor) factor += hash_of({&momentum[first], end - first});
      for (std::size_t i = first; i < end; ++i) {
        momentum[i] = mix(momentum[i], gradient[i]);
        weights[i] = mix(weights[i] + factor, momentum[i]);
      }
    }
    rate = rate % 7 + 1;
    age += grows_at > 0;
    for (std::uint64_t& word : late) word = grown() ? mix(word, norm) : 0;
  }
  std::uint64_t share_of_norm(std::span<const std::uint64_t> gradient, Coupling coupling,
                              Tensors tensors) const {
    const std::size_t first = extent(tensors.first).first;
    const std::size_t end = extent(tensors.second - 1).second;
    return hash_of(gradient.subspan(first, end - first)) +
           (coupling == Coupling::kReplica ? hash_of(weights) : 0);
  }

  bool operator==(const Model&) const = default;

  Words weights, momentum, counts, frozen, late;
  std::uint64_t grows_at;
  bool grows_apart;
  std::uint64_t rate = 1, age = 0;  // They travel in the snapshot.
};

// With fragments, the large tensor and the small ones take turns, and the last round syncs all.
inline Tensors synced_in(const ft::CommitId& commit_id, const Scenario& scenario) {
  constexpr std::size_t kAll = 1 + Model::kSmallTensors;
  if (!scenario.fragments || commit_id.step == scenario.steps) return {0, kAll};
  return commit_id.round % 2 == 1 ? Tensors{0, 1} : Tensors{1, kAll};
}

}  // namespace viceroy::simulation
