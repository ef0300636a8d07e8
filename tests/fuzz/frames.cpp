// Feeds arbitrary bytes to all that parses a peer's stream. Only Malformed may come of it.
#include "actor/message.h"
#include "host/reliable_channel.h"

using namespace viceroy;

namespace {

template <class T>
void parse(std::string_view frame) {
  try {
    const std::string encoded = wire::encode(wire::get<T>(frame));
    VICEROY_CHECK(wire::encode(wire::decode<T>(encoded)) == encoded);
  } catch (const Malformed&) {
    return;
  }
}

std::vector<std::string> frames_of(std::string_view stream, std::size_t piece) {
  std::vector<std::string> frames;
  net::FrameDecoder decoder(1024);
  try {
    while (!stream.empty()) {
      decoder.feed(wire::take(stream, std::min(piece, stream.size())),
                   [&](std::string_view frame) { frames.emplace_back(frame); });
    }
  } catch (const Malformed&) {
    return frames;
  }
  return frames;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string_view stream(reinterpret_cast<const char*>(data) + 1, size - 1);
  const auto frames = frames_of(stream, data[0] + 1);
  VICEROY_CHECK(frames == frames_of(stream, SIZE_MAX));  // However the stream is cut.
  for (const std::string& frame : frames) {
    parse<host::Envelope>(frame);
    parse<host::Command>(frame);
    parse<host::Cause>(frame);
    parse<actor::Header>(frame);
  }
  try {
    host::ReliableChannel channel;
    for (const std::string& frame : frames) {
      const auto packet = channel.receive(frame);
      if (!packet || !packet->attached) continue;
      const net::Segment segment(packet->attached->get());
      for (const auto part : segment.parts())
        VICEROY_CHECK(part.data() + part.size() <= segment.bytes().end());
    }
  } catch (const Malformed&) {
    return 0;
  }
  return 0;
}
