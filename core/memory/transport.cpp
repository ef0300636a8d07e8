#include "memory/transport.h"

#include <array>
#include <atomic>
#include <stdexcept>

#include "memory/operation.h"

namespace viceroy::memory {
namespace {

using Status = Completion::Status;

std::array<std::atomic<std::uint64_t>, std::size(kPathNames)> moved;

}  // namespace

Options& Options::force(const std::string& name) {
  if (name == "auto") return *this;
  if (std::ranges::find(kPathNames, name) == std::end(kPathNames) || name == "gpu-ipc") {
    throw std::invalid_argument(
        "the transport must be auto, shared, shared-staged, verbs, verbs-staged or tcp, not '" + name + "'");
  }
  shared = name.starts_with("shared");
  verbs = name.starts_with("verbs");
  tcp = name == "tcp";
  direct = !name.ends_with("staged");
  return *this;
}

std::uint64_t bytes_moved(Path path) { return moved.at(static_cast<std::size_t>(path)); }

Completion completed(const Operation& operation, Path path, Status status, std::uint64_t value,
                     const std::string& cause) {
  if (status == Status::kOk && (operation.verb == Verb::kCopy || operation.verb == Verb::kWrite))
    moved[static_cast<std::size_t>(path)] += operation.local.size;
  return {operation.id, status, value, path, status == Status::kFailed ? cause : ""};
}

}  // namespace viceroy::memory
