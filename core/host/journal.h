// Keeps what a host's procs print, within a bound. Each line is led by its time, stream, host, proc name
// and rank, with a tab after each.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace viceroy::host {

class Journal {
 public:
  // Writes to a file in `folder` that is named after the agent's address.
  Journal(const std::string& folder, const std::string& address);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();  // Waits briefly for the disk.

  // `lines` is whole lines, each with its newline.
  void add(int stream, const std::string& name, unsigned rank, std::string_view lines);
  // The last lines that no file took, as on a host that does not see the folder.
  std::string unwritten() const;

 private:
  // Writes on a thread of its own. An agent that blocked on a shared file system would miss its heartbeats.
  struct Writer;

  std::string host_;
  std::shared_ptr<Writer> writer_;
};

}  // namespace viceroy::host
