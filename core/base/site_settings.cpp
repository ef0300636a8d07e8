#include "base/site_settings.h"

#include <cstdlib>
#include <fstream>
#include <stdexcept>

namespace viceroy {
namespace {

std::string from_environment(const char* variable) {
  const char* text = variable ? std::getenv(variable) : nullptr;
  return text ? text : "";
}

std::string from_files(const std::string& variable) {
  const std::string named = from_environment("NCCL_CONF_FILE"), home = from_environment("HOME");
  const std::string paths[] = {named.empty() ? home + "/.nccl.conf" : named,
                               named.empty() ? home + "/.rccl.conf" : named, "/etc/nccl.conf",
                               "/etc/rccl.conf"};
  for (const std::string& path : paths) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      line.erase(line.find_last_not_of(" \t\r") + 1);
      if (line.starts_with(variable + "=")) return line.substr(variable.size() + 1);
    }
  }
  return "";
}

}  // namespace

const char* SiteSetting::name() const { return !nccls || !from_environment(ours).empty() ? ours : nccls; }

std::string SiteSetting::text() const {
  std::string given = from_environment(name());
  return given.empty() && nccls ? from_files(nccls) : given;
}

std::optional<int> SiteSetting::number(int most) const {
  const std::string given = text();
  if (given.empty()) return {};
  char* end = nullptr;
  const long value = std::strtol(given.c_str(), &end, 0);
  if (*end != '\0' || value > most)
    throw std::runtime_error(std::string(name()) + " is not a number from 0 to " + std::to_string(most));
  return value < 0 ? std::nullopt : std::optional(static_cast<int>(value));
}

}  // namespace viceroy
