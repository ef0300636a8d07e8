#include "base/overloaded.h"
#include "ft.h"
#include "platform/platform.h"
#include "rank/lighthouse_server.h"

using namespace nanobind::literals;
using namespace viceroy::ft;

namespace viceroy::bindings {
namespace {

template <class... Arguments>
Fields event_of(const char* kind, Arguments&&... arguments) {
  const nb::handle dict(reinterpret_cast<PyObject*>(&PyDict_Type));
  return nb::cast<nb::dict>(dict("event"_a = kind, std::forward<Arguments>(arguments)...));
}

double seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

std::optional<Restored> origin_of(const std::optional<std::pair<Fields, std::string>>& checkpoint) {
  if (!checkpoint) return {};
  return Restored{record_from(checkpoint->first), checkpoint->second};
}

}  // namespace

Lists lists_of(const Ranges& ranges) {
  Lists lists;
  for (const auto& [first, end] : ranges) lists.push_back({first, end});
  return lists;
}

Ranges ranges_of(nb::handle lists) {
  Ranges ranges;
  for (const auto& pair : nb::cast<Lists>(lists)) {
    if (pair.size() != 2 || pair[0] >= pair[1])
      throw std::invalid_argument("samples must be [first, end) pairs");
    ranges.push_back({pair[0], pair[1]});
  }
  return ranges;
}

Duration duration(double seconds) {
  if (!(seconds >= 0 && seconds <= 1e9)) throw std::invalid_argument("a time must be from 0 to 1e9 seconds");
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

net::Limits limits_for(const Pems& credentials) {
  if (!credentials) return {.open = true};
  const auto text = [](const nb::bytes& pem) { return std::string(pem.c_str(), pem.size()); };
  return {.tls = std::make_shared<net::TlsContext>(
              net::Credentials{text(credentials->first), text(credentials->second)})};
}

Fields describe(const Event& event) {
  return std::visit(
      Overloaded{
          [](const Record& e) {
            Fields commit = event_of(
                "commit", "step"_a = e.commit_id.step, "round"_a = e.commit_id.round, "epoch"_a = e.epoch,
                "attempt"_a = e.attempt, "replicas"_a = e.replicas, "loss"_a = e.loss, "tokens"_a = e.tokens,
                "samples"_a = lists_of(e.samples), "ledger"_a = lists_of(e.ledger), "weight"_a = e.weight,
                "skipped"_a = e.skipped, "chain"_a = nb::str("{:016x}").format(e.commit_id.chain));
            if (e.start) commit["start"] = e.start;
            if (!e.added.empty()) commit["added"] = lists_of(e.added);
            return commit;
          },
          [](const Healing& e) { return event_of("healing", "replica"_a = e.replica); },
          [](const Healed& e) {
            return event_of("healed", "replica"_a = e.replica, "step"_a = e.step, "donors"_a = e.donors,
                            "bytes"_a = e.bytes, "seconds"_a = seconds(e.took),
                            "waited"_a = seconds(e.waited));
          },
          [](const HealProgress& e) {
            return event_of("heal_progress", "replica"_a = e.replica, "bytes"_a = e.bytes,
                            "total"_a = e.total);
          },
          [](const HealWait& e) {
            return event_of("heal_wait", "replica"_a = e.replica, "step"_a = e.step, "cause"_a = e.reason);
          },
          [](const Standby& e) {
            return event_of("standby", "replica"_a = e.replica, "current"_a = e.behind.empty(),
                            "cause"_a = e.behind);
          },
          [](const PathBroken& e) {
            return event_of("path_broken", "replicas"_a = std::vector{e.reader, e.owner},
                            "cause"_a = e.reason);
          },
          [](const PathMended& e) {
            return event_of("path_mended", "replicas"_a = std::vector{e.one, e.other});
          },
          [](const Disagreed& e) { return event_of("mismatch", "step"_a = e.step, "cause"_a = e.reason); },
          [](const Diverged& e) { return event_of("parted", "step"_a = e.step, "cause"_a = e.reason); },
          [](const SetAside& e) {
            return event_of("set_aside", "replica"_a = e.replica, "incarnation"_a = e.incarnation,
                            "rank"_a = e.rank, "cause"_a = e.reason);
          },
          [](const InDoubt& e) {
            return event_of("in_doubt", "first"_a = e.first, "last"_a = e.last, "cause"_a = e.reason,
                            "awaits_rollback"_a = e.awaits_rollback);
          },
          [](const WrongSum& e) { return event_of("wrong_sum", "step"_a = e.step, "cause"_a = e.reason); },
          [](const Unchecked& e) { return event_of("unchecked", "step"_a = e.step); },
          [](const Fenced& e) { return event_of("fenced", "step"_a = e.step); },
          [](const ReplicaSuspended& e) {
            constexpr std::array kKinds{"silent", "stalled", "nan", "corrupt", "unreachable", "miscomputed"};
            return event_of("suspended", "replica"_a = e.replica,
                            "kind"_a = kKinds.at(static_cast<int>(e.kind)), "cause"_a = e.reason);
          },
          [](const Straggling& e) {
            return event_of("straggler", "replica"_a = e.replica, "slowdown"_a = e.slowdown);
          },
          [](const Evicted& e) {
            return event_of("evicted", "replica"_a = e.replica, "incarnation"_a = e.incarnation,
                            "reason"_a = e.reason, "alive"_a = e.alive);
          },
          [](const Left& e) {
            return event_of("left", "replica"_a = e.replica, "incarnation"_a = e.incarnation);
          },
          [](const Waiting& e) {
            return event_of("waiting", "replicas"_a = e.replicas, "needed"_a = e.needed);
          },
          [](const Saved& e) {
            return event_of("saved", "step"_a = e.commit_id.step, "round"_a = e.commit_id.round,
                            "draft"_a = e.staged_path, "error"_a = e.error, "cost"_a = e.cost);
          },
          [](const Restoring&) { return event_of("going_back"); },
          [](const Published&) { return event_of("published"); },
          [](const Rebuilt& e) {
            return event_of("rebuilt", "term"_a = e.term, "step"_a = e.step, "replicas"_a = e.replicas);
          },
          [](const Restored& e) {
            const auto& holders = e.record.replicas;
            constexpr std::array kTiers{"replica", "memory", "parity"};
            return event_of("restored", "step"_a = e.record.commit_id.step,
                            "tier"_a = holders.empty() ? "disk" : kTiers.at(static_cast<int>(e.tier)),
                            "repeated"_a = e.repeated, "cause"_a = e.reason, "seconds"_a = seconds(e.took),
                            "path"_a = e.checkpoint, "replicas"_a = holders, "commit"_a = describe(e.record));
          },
          [](const Lost& e) {
            return event_of("lost", "step"_a = e.step, "fallback"_a = e.fallback, "savable"_a = e.savable,
                            "in_snapshot"_a = e.in_snapshot, "cause"_a = e.reason);
          },
      },
      event);
}

Record record_from(const Fields& commit) {
  if (!commit.contains("round")) return {};
  const auto whole = [&](const char* key) { return nb::cast<std::uint64_t>(commit[key]); };
  return {.commit_id = {whole("round"), whole("step"),
                        std::stoull(nb::cast<std::string>(commit["chain"]), nullptr, 16)},
          .epoch = whole("epoch"),
          .attempt = whole("attempt"),
          .replicas = nb::cast<std::vector<ReplicaId>>(commit["replicas"]),
          .samples = ranges_of(commit["samples"]),
          .ledger = ranges_of(commit["ledger"]),
          .loss = nb::cast<double>(commit["loss"]),
          .tokens = whole("tokens"),
          .weight = nb::cast<double>(commit["weight"]),
          .skipped = nb::cast<bool>(commit["skipped"]),
          .start = commit.contains("start") ? whole("start") : 0,
          .added = commit.contains("added") ? ranges_of(commit["added"]) : Ranges()};
}

}  // namespace viceroy::bindings

void bind_lighthouse(nanobind::module_& module) {
  module.def("redirect_members", &redirect_members);
  using namespace viceroy::bindings;
  using Checkpoint = std::optional<std::pair<Fields, std::string>>;
  nb::class_<LighthouseServer>(module, "Lighthouse")
      .def(
          "__init__",
          [](LighthouseServer* self, std::string job, std::uint32_t term, std::uint32_t replicas,
             std::uint32_t min_replicas, double start_grace, double absence_timeout, double silence_timeout,
             double step_timeout, std::string staging_dir, std::uint64_t checkpoint_every, bool saves_last,
             bool must_save, const std::optional<Fields>& last, const std::string& address,
             const Pems& credentials, const Checkpoint& origin, double lease, double predecessor_lease,
             bool snapshots, const std::vector<std::pair<std::uint64_t, std::uint64_t>>& epochs) {
            std::vector<EpochEnd> history;
            history.reserve(epochs.size());
            for (const auto& [epoch, round] : epochs) history.push_back({epoch, round});
            new (self) LighthouseServer({.job = std::move(job),
                                         .term = term,
                                         .replicas = replicas,
                                         .min_replicas = min_replicas,
                                         .start_grace = duration(start_grace),
                                         .absence_timeout = duration(absence_timeout),
                                         .silence_timeout = duration(silence_timeout),
                                         .step_timeout = duration(step_timeout),
                                         .staging_dir = std::move(staging_dir),
                                         .checkpoint_every = checkpoint_every,
                                         .saves_last = saves_last,
                                         .must_save = must_save,
                                         .successor = last ? std::optional(record_from(*last)) : std::nullopt,
                                         .lease = duration(lease),
                                         .predecessor_lease = duration(predecessor_lease),
                                         .snapshots = snapshots,
                                         .history = std::move(history)},
                                        address, limits_for(credentials), origin_of(origin));
          },
          nb::kw_only(), "job"_a, "term"_a, "replicas"_a, "min_replicas"_a, "start_grace"_a,
          "absence_timeout"_a, "silence_timeout"_a, "step_timeout"_a, "staging_dir"_a, "checkpoint_every"_a,
          "saves_last"_a, "must_save"_a, "last"_a.none(), "address"_a, "credentials"_a.none(),
          "origin"_a.none(), "lease"_a, "predecessor_lease"_a, "snapshots"_a, "history"_a)
      .def_prop_ro("address", &LighthouseServer::address)
      .def(
          "take_events",
          [](LighthouseServer& server, double timeout) {
            const std::vector<Event> events = [&] {
              const nb::gil_scoped_release release;
              return server.take_events(duration(timeout));
            }();
            std::vector<Fields> all;
            all.reserve(events.size());
            for (const Event& event : events) all.push_back(describe(event));
            return all;
          },
          "timeout"_a)
      .def(
          "logged",
          [](LighthouseServer& server, std::uint64_t round, std::uint64_t epoch) {
            server.call(&Lighthouse::logged, round, epoch);
          },
          "round"_a, "epoch"_a, WithoutGil())
      .def(
          "declare_dead",
          [](LighthouseServer& server, ReplicaId replica, std::uint64_t incarnation) {
            server.call(&Lighthouse::declare_dead, replica, incarnation);
          },
          "replica"_a, "incarnation"_a, WithoutGil())
      .def(
          "renew",
          [](LighthouseServer& server, double as_of, bool heard) {
            server.call(&Lighthouse::renew, Time(duration(as_of)), heard);
          },
          "as_of"_a, "heard"_a, WithoutGil())
      .def(
          "scale",
          [](LighthouseServer& server, std::uint32_t replicas) { server.call(&Lighthouse::scale, replicas); },
          "replicas"_a, WithoutGil())
      .def(
          "release",
          [](LighthouseServer& server, std::optional<ReplicaId> replica) {
            server.call(&Lighthouse::release, replica);
          },
          "replica"_a.none(), WithoutGil())
      .def(
          "request_checkpoint",
          [](LighthouseServer& server) { server.call(&Lighthouse::request_checkpoint); }, WithoutGil())
      .def(
          "forgo_snapshots", [](LighthouseServer& server) { server.call(&Lighthouse::forgo_snapshots); },
          WithoutGil())
      .def(
          "published",
          [](LighthouseServer& server, std::uint64_t round, bool whole) {
            server.call(&Lighthouse::published, round, whole);
          },
          "round"_a, "whole"_a, WithoutGil())
      .def(
          "roll_back",
          [](LighthouseServer& server, const Checkpoint& origin) {
            server.call(&Lighthouse::roll_back, origin_of(origin));
          },
          "origin"_a.none())
      .def(
          "restore",
          [](LighthouseServer& server, const Checkpoint& origin) {
            server.call(&Lighthouse::restore, origin_of(origin));
          },
          "origin"_a.none());
}
