#include "verbs/settings.h"

#include <cstdlib>
#include <sstream>
#include <stdexcept>

namespace viceroy::verbs {
namespace {

std::string text_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? text : "";
}

// In NCCL's form: beginnings of names, or whole names after a "=". Either may have a ":PORT".
bool lists(std::string list, const std::string& card, int port) {
  const bool excludes = list.starts_with('^');
  list.erase(0, excludes ? 1 : 0);
  const bool whole = list.starts_with('=');
  std::istringstream entries(list.substr(whole ? 1 : 0));
  for (std::string entry; std::getline(entries, entry, ',');) {
    std::istringstream parts(entry);
    std::string name;
    int only = 0;
    std::getline(parts, name, ':') >> only;
    if (name.empty() || (whole ? card != name : !card.starts_with(name))) continue;
    if (only == 0 || only == port || (port == 0 && !excludes)) return !excludes;
  }
  return excludes;
}

std::string card_list() {
  const std::string ours = text_in("VICEROY_RDMA_CARDS");
  return ours.empty() ? text_in("NCCL_IB_HCA") : "=" + ours;
}

}  // namespace

bool cards_are_named() { return !card_list().empty(); }

bool is_wanted(const std::string& card, int port) {
  return !cards_are_named() || lists(card_list(), card, port);
}

std::optional<int> number_in(const char* ours, const char* nccls, int most) {
  const char* variable = text_in(ours).empty() ? nccls : ours;
  const std::string text = text_in(variable);
  if (text.empty() || text == "-1") return {};
  char* end = nullptr;
  const long number = std::strtol(text.c_str(), &end, 0);
  if (*end != '\0' || number < 0 || number > most)
    throw std::runtime_error(std::string(variable) + " is not a number from 0 to " + std::to_string(most));
  return static_cast<int>(number);
}

}  // namespace viceroy::verbs
