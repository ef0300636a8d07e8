// A rank's training state, as its peers see it. Donating costs the thread that trains only these few calls.
#pragma once

#include <string_view>

#include "memory/processor.h"
#include "memory/transport.h"
#include "protocol/messages.h"

namespace viceroy::ft {

// Tensors that one update changes together: a parameter and its optimizer state.
struct Piece {
  enum class Kind : std::uint8_t {
    kTrained,
    kFrozen,  // Updates are expected to leave it alone.
    kLocal,   // It differs between replicas and changes between commits, like DiLoCo's inner optimizer.
  };
  std::vector<memory::Span> tensors;
  Kind kind = Kind::kTrained;
};

std::vector<memory::Span> tensors_of(const std::vector<Piece>& pieces);
std::size_t bytes_of(const std::vector<Piece>& pieces);

// All of a state's tensors, in host memory.
struct Backup {
  std::unique_ptr<std::byte[]> bytes;
  std::vector<memory::Span> tensors;
};

// Precedes the bytes of a snapshot, which holds whatever is not a tensor of fixed place and size.
struct SnapshotHeader {
  std::uint64_t size;
  std::uint64_t checksum;
  std::uint64_t digest;  // The hash of the digests that the state had right after its update.
};
inline constexpr std::size_t kMaxSnapshot = 256 << 20;

// The sizes and checksums of a tensor's consecutive ranges.
using TensorChecksums = std::vector<std::pair<std::size_t, std::uint64_t>>;
// For each tensor of the pieces in order, those that its digests were made from. A local piece's have none.
using Checksums = std::vector<TensorChecksums>;

bool has_checksums(memory::Span host_tensor, const TensorChecksums& checksums);

class State {
 public:
  // The tensors take keys from kFirstStateKey on, in order. `device` is the one whose streams update them.
  // Without `quarters`, a piece's first digest is of all of its first tensor.
  State(memory::Transport& transport, std::vector<Piece> pieces, int device, bool quarters = false);
  ~State() { processors_[device_].drain(); }  // NOLINT(bugprone-exception-escape): the processor exists.

  const std::vector<Piece>& pieces() const { return pieces_; }
  // Call it only while the state is withdrawn. Tensors that are no longer among the pieces must stay valid
  // until nothing else shares what this returns, since a peer may still be reading them.
  std::vector<std::shared_ptr<const void>> replace(std::vector<Piece> pieces);
  Digests digests(void* stream, Checksums* checksums = nullptr);  // Local pieces have zeros.
  // Any tensor's. They are taken from `known` if that has them, and otherwise the tensor is read.
  TensorChecksums checksums_of(memory::Span tensor, const Checksums& known, void* stream);
  void wait_for(void* stream);

  // Once `stream` has done its work, the state is of that version, and may be read. Versions only rise.
  void offer(std::uint64_t state_version, std::string_view snapshot, void* stream, std::uint64_t digest = 0);
  // Call it before the update that leads to that version, so that no read of a half-updated state counts.
  void withdraw(std::uint64_t state_version);
  // The same pair for local pieces.
  void offer_local(void* stream);
  void withdraw_local();
  std::string snapshot() const;  // The last that was offered.

  // No update may be running. Null if there is no memory for it.
  std::unique_ptr<Backup> back_up();
  void restore(const Backup& backup, void* stream);

 private:
  memory::Transport& transport_;
  std::vector<Piece> pieces_;
  const int device_;
  const bool quarters_;
  const memory::Span snapshot_;
  memory::Processors processors_;
  std::uint64_t local_updates_ = 0;
};

}  // namespace viceroy::ft
