// An agent's open questions to its procs. Used only by the loop's handlers.
#pragma once

#include <map>

#include "host/protocol.h"

namespace viceroy::host {

class Inspections {
 public:
  struct ProbeTarget {
    ProcId id;
    std::shared_ptr<net::Link> link;  // Absent if it is not to be asked.
    Strings row;                      // Its answer is appended.
  };
  using Done = std::function<void(std::vector<Strings> rows)>;

  Inspections(net::Loop& loop, ProcRef agent) : loop_(loop), agent_(std::move(agent)) {}

  // Calls `done` when all have answered, or else when the command's time is up.
  void open(const Inspect& command, std::vector<ProbeTarget> targets, Done done);
  void on_reply(const ProcId& from, const ProbeReply& probe_reply);
  void on_proc_ended(const ProcId& ended);

 private:
  struct Inspection {
    std::vector<Strings> rows;
    std::unordered_map<ProcId, ProbeTarget, ProcIdHash> waiting;
    Done done;
  };

  void ask(const Probe& probe);
  void close(std::uint64_t id);

  net::Loop& loop_;
  ProcRef agent_;
  std::uint64_t last_ = 0;
  std::map<std::uint64_t, Inspection> open_;
};

// The text of /proc/PID/stat, or nothing.
std::string process_status(int pid);

// In a proc: what the handler of that signal writes to stderr.
std::string output_of_handler(int signal);

}  // namespace viceroy::host
