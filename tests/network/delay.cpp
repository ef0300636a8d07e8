// delay NEAR FAR MILLISECONDS LOSS makes two TAP devices, and passes frames between them until its input
// ends. Those from NEAR take that long, and that share of them is lost. It stands in for netem, which many
// kernels lack.
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <string>

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kMostFrames = 1 << 16;

// Frames stay as large as the kernel made them, so there are few.
int make_tap(const std::string& name) {
  const int tap = ::open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  ifreq request{};
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  if (::ioctl(tap, TUNSETIFF, &request) == 0 && ::ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) == 0)
    return tap;
  std::perror("cannot make a TAP device");
  std::exit(1);
}

// A device that is down loses the frame, as a wire would.
void put(int tap, const char* frame, std::size_t size) {
  [[maybe_unused]] const auto sent = ::write(tap, frame, size);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 5) return 2;
  const int near = make_tap(arguments[1]), far = make_tap(arguments[2]);
  const std::chrono::milliseconds delay(std::strtol(arguments[3], nullptr, 10));
  std::bernoulli_distribution lost(std::strtod(arguments[4], nullptr));
  std::minstd_rand random(std::random_device{}());
  std::puts("ready");
  std::fflush(stdout);
  std::deque<std::pair<Clock::time_point, std::string>> line;
  std::array<pollfd, 3> watched{{{STDIN_FILENO, POLLIN, 0}, {near, POLLIN, 0}, {far, POLLIN, 0}}};
  for (std::array<char, 70'000> frame; !watched[0].revents;) {
    for (ssize_t size = 0; (size = ::read(far, frame.data(), frame.size())) > 0;)
      put(near, frame.data(), size);
    for (ssize_t size = 0; (size = ::read(near, frame.data(), frame.size())) > 0;) {
      if (line.size() < kMostFrames && !lost(random))
        line.emplace_back(Clock::now() + delay, std::string(frame.data(), size));
    }
    for (; !line.empty() && line.front().first <= Clock::now(); line.pop_front())
      put(far, line.front().second.data(), line.front().second.size());
    const auto left = line.empty() ? std::chrono::hours(1) : line.front().first - Clock::now();
    ::poll(watched.data(), watched.size(),
           std::max(0, static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count())));
  }
}
