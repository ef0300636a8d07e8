#include "protocol/messages.h"

#include "memory/processor.h"

namespace viceroy::ft {

std::uint64_t chain_of(std::uint64_t previous, Record record) {
  record.commit_id.chain = previous;
  std::uint64_t hash = 0xCBF29CE484222325;  // FNV-1a.
  for (const char byte : wire::encode(record))
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return hash;
}

std::size_t View::index_of(ReplicaId replica) const {
  return std::ranges::find(peers, replica, &Peer::replica) - peers.begin();
}

bool View::has_all_of(const View& other) const {
  return std::ranges::all_of(other.peers, [&](const Peer& peer) {
    return std::ranges::find(peers, peer.address, &Peer::address) != peers.end();
  });
}

std::uint64_t hash_of(const Digests& digests) {
  return memory::checksum(digests.data(), digests.size() * sizeof digests[0]);
}

std::optional<std::size_t> differing_throughout(const Digests& some, const Digests& others) {
  for (std::size_t first = 0; first < some.size(); first += kDigestsPerPiece) {
    std::size_t filled = 0, different = 0;
    for (std::size_t index = first; index < first + kQuarters; ++index) {
      filled += some[index] != 0;
      different += some[index] != others[index];
    }
    if (different > 1 && different >= std::min(filled, kQuarters - 1)) return first / kDigestsPerPiece;
  }
  return {};
}

}  // namespace viceroy::ft
