#include "rank/member.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>

#include "snapshot.h"
#include "snapshot/snapshots.h"

using namespace nanobind::literals;
using namespace viceroy;
using namespace viceroy::bindings;
using namespace viceroy::ft;

namespace {

using Pieces = std::vector<std::pair<std::vector<Tensor>, Piece::Kind>>;

using Regions = std::vector<std::shared_ptr<const void>>;

// Keeps the tensors alive for as long as the member, or a peer's read, uses them.
struct BoundMember {
  Tensor like;
  Pieces pieces;
  std::vector<std::pair<Pieces, Regions>> replaced;
  // The tensors of `send_buffer` and `result` share it, and it gets their memory when that is replaced.
  std::shared_ptr<Regions> buffers = std::make_shared<Regions>();
  std::shared_ptr<void> sigterm;
  std::unique_ptr<Member> member;

  void free_replaced() {
    std::erase_if(replaced, [](const auto& entry) {
      return std::ranges::all_of(entry.second, [](const auto& region) { return region.use_count() <= 1; });
    });
  }

  auto buffer(memory::Span span) {
    using Owners = std::pair<nb::object, std::shared_ptr<Regions>>;
    const nb::capsule owner(new Owners(nb::find(*this), buffers),
                            [](void* owners) noexcept { delete static_cast<Owners*>(owners); });
    return tensor_of(span, like, owner);
  }
};

std::vector<Piece> spans_of(const Pieces& pieces) {
  std::vector<Piece> all;
  for (const auto& [tensors, kind] : pieces) {
    Piece& piece = all.emplace_back(Piece{.kind = kind});
    for (const Tensor& tensor : tensors) piece.tensors.push_back(span_of(tensor));
  }
  return all;
}

// The digests' checksums serve for the snapshot too, so the state is not read once more for them.
SnapshotTensors offered_tensors(BoundMember& self, bool shared) {
  SnapshotTensors tensors;
  for (const auto& [piece, kind] : self.pieces) {
    for (const Tensor& tensor : piece)
      tensors.add(tensor, shared && kind != Piece::Kind::kLocal, span_of(self.like).device);
  }
  const Checksums& checksums = self.member->offered_checksums();
  for (std::size_t index = 0; index < checksums.size(); ++index) {
    for (const auto& [size, sum] : checksums[index]) tensors.all[index].checks.push_back({size, sum});
  }
  return tensors;
}

void bind_checksums(nb::module_& module) {
  module.def(
      "has_checksums",
      [](const Tensor& tensor, const TensorChecksums& checksums) {
        return has_checksums(span_of(tensor), checksums);
      },
      "tensor"_a, "checksums"_a, WithoutGil());
}

void bind_actions(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def_ro("id", &Batch::id)
      .def_ro("index", &Batch::index)
      .def_ro("count", &Batch::count)
      .def_ro("counts", &Batch::counts);
  nb::class_<TakeFingerprint>(module, "TakeFingerprint").def_ro("serial", &TakeFingerprint::serial);
  const nb::class_<Audit> audit(module, "Audit");
  const nb::class_<FinishWork> finish_work(module, "FinishWork");
  const nb::class_<Discard> discard(module, "Discard");
  const nb::class_<Offer> offer(module, "Offer");
  nb::class_<Apply>(module, "Apply")
      .def_ro("replay", &Apply::replay)
      .def_ro("save", &Apply::save)
      .def_prop_ro("whole", [](const Apply& apply) { return apply.readiness.whole; })
      .def_prop_ro("fetched", [](const Apply& apply) { return apply.readiness.fetched; });
  nb::class_<Load>(module, "Load").def_prop_ro("snapshot", [](const Load& load) {
    return nb::bytes(load.snapshot.data(), load.snapshot.size());
  });
  nb::class_<Restore>(module, "Restore").def_ro("checkpoint", &Restore::checkpoint);
  nb::class_<Finished>(module, "Finished")
      .def_ro("holds_state", &Finished::holds_state)
      .def_ro("released", &Finished::released)
      .def_ro("error", &Finished::error)
      .def_ro("last_step", &Finished::last_step);
  nb::class_<Resize>(module, "Resize").def_prop_ro("added", [](const Resize& resize) {
    return lists_of(resize.added);
  });
  nb::class_<SnapshotQuery>(module, "SnapshotQuery").def_prop_ro("history", [](const SnapshotQuery& query) {
    static_assert(SnapshotQuery::kOpenEnd == viceroy::snapshot::Filter::kOpenEnd);
    std::map<std::uint64_t, std::uint64_t> rounds;
    for (const auto& [epoch, round] : query.history) rounds[epoch] = round;
    return rounds;
  });
  nb::class_<Save>(module, "Save").def_ro("serial", &Save::serial);
}

memory::Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.itemsize()) {
    case 1:
      return memory::Dtype::kBlock8;
    case 2:
      return memory::Dtype::kBfloat16;
    case 4:
      return memory::Dtype::kFloat32;
    default:
      return memory::Dtype::kInt64;
  }
}

void make_member(BoundMember* self, nb::handle place, std::uint64_t start, std::uint64_t steps,
                 std::uint32_t micro_batches, std::uint32_t micro_batch, std::uint32_t sync_every,
                 std::uint32_t check_every, double tolerance, std::uint64_t layout, bool initialised,
                 Tensor like, std::vector<std::size_t> buckets, std::size_t tail,
                 std::vector<std::size_t> fragments, Pieces pieces, std::vector<std::string> names,
                 double heal_rate, bool backup, std::shared_ptr<CollectiveBackend> backend, bool solo,
                 Stream stream) {
  const Seat seat(place,
                  {steps, micro_batches, micro_batch, sync_every, check_every, false, 0, start, tolerance},
                  layout);
  MemberOptions options{.seat = seat.options,
                        .initialised = initialised,
                        .buckets = {dtype_of(like), std::move(buckets), span_of(like).device,
                                    std::move(fragments), std::move(backend), solo, tail},
                        .pieces = spans_of(pieces),
                        .heal_rate = heal_rate,
                        .backup = backup};
  options.seat.join.names = std::move(names);
  auto sigterm = Seat::catch_sigterm();
  auto member = [&] {
    const nb::gil_scoped_release release;
    return std::make_unique<Member>(seat.make_transport(), std::move(options), pointer(stream));
  }();
  new (self) BoundMember{.like = std::move(like),
                         .pieces = std::move(pieces),
                         .sigterm = std::move(sigterm),
                         .member = std::move(member)};
}

}  // namespace

void bind_member(nb::module_& module) {
  bind_checksums(module);
  bind_actions(module);
  nb::enum_<Piece::Kind>(module, "PieceKind")
      .value("trained", Piece::Kind::kTrained)
      .value("frozen", Piece::Kind::kFrozen)
      .value("local", Piece::Kind::kLocal);
  const nb::exception<Excluded> excluded(module, "Excluded", PyExc_RuntimeError);
  nb::class_<BoundMember>(module, "Member",
                          "One rank's part in a job. Tensors are contiguous, and cross by DLPack.")
      .def("__init__", make_member, "seat"_a, nb::kw_only(), "start"_a, "steps"_a, "micro_batches"_a,
           "micro_batch"_a, "sync_every"_a, "check_every"_a, "tolerance"_a, "layout"_a, "initialised"_a,
           "like"_a, "buckets"_a, "tail"_a, "fragments"_a, "pieces"_a, "names"_a, "heal_rate"_a,
           "backup"_a = false, "backend"_a = nb::none(), "solo"_a = false, "stream"_a)
      .def(
          "next",
          [](BoundMember& self, Stream stream, double timeout) {
            return self.member->next(pointer(stream), memory::Clock::now() + duration(timeout));
          },
          "stream"_a, "timeout"_a, WithoutGil())
      .def(
          "agree", [](BoundMember& self, bool whole, bool fetched) { self.member->agree({whole, fetched}); },
          "whole"_a, "fetched"_a, WithoutGil())
      .def(
          "send_buffer", [](BoundMember& self) { return self.buffer(self.member->send_buffer()); },
          nb::rv_policy::reference, nb::sig("def send_buffer(self) -> typing.Any"))
      .def("route",
           [](BoundMember& self) {
             const Reducer::Route route = self.member->route();
             return std::pair(route.backend, route.path_names());
           })
      .def(
          "result", [](BoundMember& self) { return self.buffer(self.member->result()); },
          nb::rv_policy::reference, nb::sig("def result(self) -> typing.Any"))
      .def(
          "resize",
          [](BoundMember& self, const Lists& added, std::vector<std::size_t> buckets, std::size_t tail) {
            Ranges ranges = ranges_of(nb::cast(added));
            const auto old = std::exchange(self.buffers, std::make_shared<Regions>());
            const nb::gil_scoped_release release;
            *old = self.member->resize(std::move(ranges), std::move(buckets), tail);
          },
          "added"_a, "buckets"_a, "tail"_a)
      .def(
          "replace",
          [](BoundMember& self, Pieces pieces, bool blank) {
            std::vector<Piece> spans = spans_of(pieces);
            auto& old = self.replaced.emplace_back(std::exchange(self.pieces, std::move(pieces)), Regions());
            {
              const nb::gil_scoped_release release;
              old.second = self.member->replace(std::move(spans), blank);
            }
            self.free_replaced();
          },
          "pieces"_a, "blank"_a)
      .def(
          "invalidate_state", [](BoundMember& self) { self.member->invalidate_state(); }, WithoutGil())
      .def(
          "set_outside", [](BoundMember& self, bool outside) { self.member->set_outside(outside); },
          "outside"_a, WithoutGil())
      .def(
          "digests",
          [](BoundMember& self, Stream stream) {
            const Digests all = self.member->digests(pointer(stream));
            std::vector<std::uint64_t> each;
            for (std::size_t first = 0; first < all.size(); first += kDigestsPerPiece)
              each.push_back(memory::checksum(&all[first], kDigestsPerPiece * sizeof all[0]));
            return each;
          },
          "stream"_a, WithoutGil(), "One for each piece.")
      .def(
          "release",
          [](BoundMember& self, std::size_t bucket, Stream stream) {
            self.member->release(bucket, pointer(stream));
          },
          "bucket"_a, "stream"_a, WithoutGil())
      .def(
          "fingerprint",
          [](BoundMember& self, std::uint64_t serial, Stream stream) {
            self.member->fingerprint(serial, pointer(stream));
          },
          "serial"_a, "stream"_a, WithoutGil())
      .def(
          "sketch", [](BoundMember& self, Stream stream) { return self.member->sketch(pointer(stream)); },
          "stream"_a, WithoutGil())
      .def(
          "intact", [](BoundMember& self, Stream stream) { return self.member->intact(pointer(stream)); },
          "stream"_a, WithoutGil())
      .def(
          "answer",
          [](BoundMember& self, const Audit& audit, bool touched, Stream stream) {
            self.member->answer(audit, pointer(stream), touched);
          },
          "audit"_a, "touched"_a, "stream"_a, WithoutGil())
      .def(
          "finish_work",
          [](BoundMember& self, double loss_sum, std::uint64_t tokens, std::uint64_t unscored, double weight,
             bool finite, const std::vector<std::uint64_t>& wanted, bool touched, Stream stream) {
            Contribution contribution{.loss_sum = loss_sum,
                                      .tokens = tokens,
                                      .weight = weight,
                                      .finite = finite,
                                      .unscored = unscored};
            for (const std::uint64_t number : wanted) contribution.wanted.push_back({number, number + 1});
            self.member->finish_work(std::move(contribution), pointer(stream), touched);
          },
          "loss_sum"_a, "tokens"_a, "unscored"_a, "weight"_a, "finite"_a, "wanted"_a, "touched"_a, "stream"_a,
          WithoutGil())
      .def(
          "offer",
          [](BoundMember& self, const nb::bytes& snapshot, Stream stream) {
            self.free_replaced();
            const std::string_view bytes(snapshot.c_str(), snapshot.size());
            const nb::gil_scoped_release release;
            self.member->offer(bytes, pointer(stream));
          },
          "snapshot"_a, "stream"_a)
      .def(
          "offer_local",
          [](BoundMember& self, Stream stream) { self.member->state().offer_local(pointer(stream)); },
          "stream"_a)
      .def("withdraw_local", [](BoundMember& self) { self.member->state().withdraw_local(); })
      .def("applied", [](BoundMember& self) { return describe(self.member->applied()); })
      .def("backlog",
           [](BoundMember& self) {
             const std::string bytes = wire::encode(self.member->backlog());
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("held",
           [](BoundMember& self) {
             const auto record = self.member->held();
             return record ? std::optional(describe(*record)) : std::nullopt;
           })
      .def("report_progress", [](BoundMember& self) { self.member->report_progress(); })
      .def("staging_dir",
           [](BoundMember& self) {
             const auto lock = self.member->client().lock();
             const Voter& voter = self.member->client().voter();
             return voter.welcome() ? voter.welcome()->staging_dir
                                    : voter.dismissal().value_or(Dismissed()).staging_dir;
           })
      .def(
          "wants_last_save",
          [](BoundMember& self) {
            const auto lock = self.member->client().lock();
            const Voter& voter = self.member->client().voter();
            const auto& welcome = voter.welcome();
            return welcome && !voter.behind() &&
                   (welcome->saves_last || voter.applied().replicas.size() < welcome->replicas);
          },
          "Whether the applied commit should have a checkpoint, if the script has ended the job with it.")
      .def(
          "saved",
          [](BoundMember& self, const Fields& commit, std::string staged_path, std::string error,
             double cost) {
            self.member->client().saved(
                {record_from(commit).commit_id, std::move(staged_path), std::move(error), cost});
          },
          "commit"_a, "draft"_a, "error"_a, "cost"_a)
      .def("offered_tensors", offered_tensors, "shared"_a)
      .def(
          "checksums_of",
          [](BoundMember& self, const Tensor& tensor, bool offered, Stream stream) {
            const Checksums none;
            const Checksums& known = offered ? self.member->offered_checksums() : none;
            return self.member->state().checksums_of(span_of(tensor), known, pointer(stream));
          },
          "tensor"_a, "offered"_a, "stream"_a, WithoutGil())
      .def("changed_in_step", [](BoundMember& self) { return self.member->changed_in_step(); })
      .def(
          "set_restorable",
          [](BoundMember& self, bool restorable) { self.member->set_restorable(restorable); }, "restorable"_a)
      .def(
          "answer_snapshot_query",
          [](BoundMember& self, const Fields& commit, bool rebuilt, std::string trouble,
             const nb::bytes& backlog) {
            const auto record =
                commit.begin() != commit.end() ? std::optional(record_from(commit)) : std::nullopt;
            SnapshotAnswer answer{record, rebuilt, std::move(trouble)};
            if (record)
              answer.backlog = wire::decode<Backlog>(std::string_view(backlog.c_str(), backlog.size()));
            self.member->answer(answer);
          },
          "commit"_a, "rebuilt"_a, "trouble"_a, "backlog"_a)
      .def("resign", [](BoundMember& self) { self.member->client().resign(); })
      .def(
          "close",
          [](BoundMember& self, bool leave) {
            self.member->close(leave);
            self.sigterm.reset();
          },
          "leave"_a, WithoutGil());
}
