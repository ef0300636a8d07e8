// What a site has set for its RDMA cards. NCCL's variables, which RCCL reads too, are the defaults of ours.
#pragma once

#include <optional>
#include <string>

namespace viceroy::verbs {

// Whether VICEROY_RDMA_CARDS or NCCL_IB_HCA lists cards.
bool cards_are_named();
// With port 0, whether any of that card's ports may be.
bool is_wanted(const std::string& card, int port);
// The first of these variables that is set, unless it is -1. Throws if it is no number from 0 to `most`.
std::optional<int> number_in(const char* ours, const char* nccls, int most);

}  // namespace viceroy::verbs
