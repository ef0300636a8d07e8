// A stand-in for the HIP runtime, on host memory. As on a GPU, streams run in the background, errors stick,
// and the processor cannot touch a device address: the bytes lie at a fixed distance from it.
//
// It has these habits of ROCm 6.4 to 7.2:
// - The streams of one priority share four hardware queues, in each of which work runs in order.
// - An IPC open waits 10 s for an exporter that is frozen or dead. An IPC close waits for all streams.
// - hipMemRetainAllocationHandle crashes on ordinary memory, and takes no reference to a segment.
// To free memory that another process maps is undefined, and aborts here.
//
// FAKE_HIP_DEVICES       The number of devices (2).
// FAKE_HIP_SEGMENTS      hipMalloc maps 2 MiB segments, as torch's expandable segments do.
// FAKE_HIP_PEER_MEMORY   An RDMA card can register device addresses.
// FAKE_HIP_REPAIRED      It is release 8, whose hipMemRetainAllocationHandle is right.
// FAKE_HIP_WRONG_IPC     An IPC open succeeds, and maps other memory.
// FAKE_HIP_FAIL, FAKE_HIP_CRASH, FAKE_HIP_HANG   Lists of calls that do so. They may change at any time.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "gpu/hip.h"

using namespace std::chrono_literals;
using namespace viceroy::gpu;

// So that the definitions below must match what the core declares.
#define VICEROY_DECLARE(result, name, ...) extern "C" result name(__VA_ARGS__);
VICEROY_HIP_CALLS(VICEROY_DECLARE)
VICEROY_HIP_OPTIONAL_CALLS(VICEROY_DECLARE)
VICEROY_HIP_7_CALLS(VICEROY_DECLARE)

#define ENTER \
  if (is_to_fail(__func__)) return fail(kInjected)

namespace {

constexpr Status kInvalid = 1;
constexpr Status kInvalidDevice = 101;
constexpr Status kInjected = 999;
constexpr std::size_t kSpace = std::size_t{1} << 36;
constexpr std::size_t kSegment = 2 << 20;

thread_local Status last_error = 0;
thread_local int current_device = 0;

Status fail(Status status) { return last_error = status; }

bool lists(const char* variable, const char* call) {
  const char* list = std::getenv(variable);
  return list && (std::string(list) + ",").find(std::string(call) + ",") != std::string::npos;
}

std::atomic<const char*> call_to_hold = nullptr;
std::atomic<int> holding_fd = -1;

void wait_for_byte(int fd) {
  char byte = 0;
  std::ignore = read(fd, &byte, 1);
}

bool is_to_fail(const char* call) {
  if (lists("FAKE_HIP_CRASH", call)) *static_cast<volatile char*>(MAP_FAILED) = 0;
  while (lists("FAKE_HIP_HANG", call)) pause();
  const char* held = call_to_hold;
  if (held && std::strcmp(held, call) == 0 && call_to_hold.exchange(nullptr)) wait_for_byte(holding_fd);
  return lists("FAKE_HIP_FAIL", call);
}

bool comes_true(std::chrono::seconds patience, const std::function<bool()>& condition) {
  for (const auto deadline = std::chrono::steady_clock::now() + patience; !condition();) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

// A process that has been killed looks runnable until it has exited, but it answers nobody.
bool is_running(pid_t pid) {
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  bool runnable = false, killed = false;
  for (std::string word, value; status >> word;) {
    if (word == "State:" && status >> value) runnable = !std::strchr("TZX", value[0]);
    if (word == "ShdPnd:" && status >> value)
      killed = (std::stoull(value, nullptr, 16) >> (SIGKILL - 1) & 1) != 0;
  }
  return runnable && !killed;
}

int device_count() {
  const char* count = std::getenv("FAKE_HIP_DEVICES");
  return count ? std::stoi(count) : 2;
}

struct Range {
  enum class Kind : std::uint8_t { kWhole, kOwnSegment, kOpened, kMapped };
  Kind kind;
  std::size_t size;
  int fd;
  int device;
  char* allocation;
};

struct Memory {
  char* const start = static_cast<char*>(
      mmap(nullptr, 2 * kSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  char* next = start;
  std::recursive_mutex mutex;
  std::map<char*, Range> ranges;

  char* reserve(std::size_t size) { return std::exchange(next, next + (size / kSegment + 2) * kSegment); }

  static void place(char* at, std::size_t size, int protection, int flags, int fd) {
    if (mmap(at, size, protection, flags | MAP_FIXED, fd, 0) != at) std::abort();
  }

  void add(char* at, const Range& range, int protection = PROT_READ | PROT_WRITE) {
    place(at + kSpace, range.size, protection, MAP_SHARED, range.fd);
    if (std::getenv("FAKE_HIP_PEER_MEMORY"))
      place(at, range.size, PROT_READ | PROT_WRITE, MAP_SHARED, range.fd);
    ranges.emplace(at, range);
  }

  // Everything that was allocated at that address, if it is of one of those kinds.
  Status remove(void* allocation, Range::Kind one, Range::Kind other) {
    const auto removed = std::erase_if(ranges, [&](const auto& entry) {
      const auto& [at, range] = entry;
      if (range.allocation != allocation || (range.kind != one && range.kind != other)) return false;
      for (char* alias : {at, at + kSpace})
        place(alias, range.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
      return close(range.fd) == 0;
    });
    return removed > 0 ? 0 : fail(kInvalid);
  }

  const std::pair<char* const, Range>* find(const void* pointer) {
    auto entry = ranges.upper_bound(static_cast<char*>(const_cast<void*>(pointer)));
    if (entry == ranges.begin()) return nullptr;
    --entry;
    return entry->first + entry->second.size <= pointer ? nullptr : &*entry;
  }
};

Memory& memory() {
  static Memory& only = *new Memory;
  return only;
}

#define LOCKED \
  ENTER;       \
  const std::lock_guard lock(memory().mutex)

// Its thread lives for ever.
class HardwareQueue {
 public:
  HardwareQueue() {
    std::thread([this] { run(); }).detach();
  }

  // Returns the work's number in this queue.
  std::uint64_t add(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    changed_.notify_all();
    return done_ + queue_.size();
  }

  bool has_done(std::uint64_t number, bool wait) {
    std::unique_lock lock(mutex_);
    if (wait) changed_.wait(lock, [&] { return done_ >= number; });
    return done_ >= number;
  }

 private:
  [[noreturn]] void run() {
    for (std::unique_lock lock(mutex_);; changed_.notify_all()) {
      changed_.wait(lock, [this] { return !queue_.empty(); });
      const std::function<void()> work = queue_.front();
      lock.unlock();
      work();
      lock.lock();
      queue_.pop_front();
      ++done_;
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::uint64_t done_ = 0;
};

// It is never destroyed. All devices share one set of hardware queues.
class Stream {
 public:
  explicit Stream(int priority) {
    constexpr std::size_t kHardwareQueues = 4;
    const std::lock_guard lock(all().mutex);
    std::vector<Stream*>& alike = all().by_priority[std::clamp(priority, -1, 1)];
    queue_ =
        alike.size() < kHardwareQueues ? new HardwareQueue : alike[alike.size() % kHardwareQueues]->queue_;
    alike.push_back(this);
  }

  static Stream& of(void* stream) {
    static Stream& usual = *new Stream(0);
    return stream ? *static_cast<Stream*>(stream) : usual;
  }

  static void wait_for_all() {
    std::unique_lock lock(all().mutex);
    const auto by_priority = all().by_priority;
    lock.unlock();
    for (const auto& [priority, streams] : by_priority) {
      for (Stream* stream : streams) stream->is_idle(true);
    }
  }

  Status add(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    last_ = queue_->add(std::move(work));
    return 0;
  }

  bool is_idle(bool wait) { return queue_->has_done(last_, wait); }

 private:
  struct All {
    std::mutex mutex;
    std::map<int, std::vector<Stream*>> by_priority;
  };
  static All& all() {
    static All& only = *new All;
    return only;
  }

  HardwareQueue* queue_;
  std::mutex mutex_;
  std::atomic<std::uint64_t> last_ = 0;
};

using Event = std::shared_future<void>;

std::atomic<int> exports = 0;

struct Exported {
  pid_t pid;
  int fd;
  std::size_t size;
  ino_t file;
};

ino_t file_of(int fd) {
  struct stat status{};
  return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

void* bytes_at(const void* pointer) {
  auto* at = static_cast<char*>(const_cast<void*>(pointer));
  return at >= memory().start && at < memory().start + kSpace ? at + kSpace : at;
}

void* as_segment(int fd) { return reinterpret_cast<void*>(std::intptr_t{fcntl(fd, F_DUPFD_CLOEXEC, 3)}); }
int fd_of(void* segment) { return static_cast<int>(reinterpret_cast<std::intptr_t>(segment)); }

}  // namespace

extern "C" {

// How many ranges of other processes' memory this one holds.
int fake_hip_mappings() {
  const std::lock_guard lock(memory().mutex);
  int count = 0;
  for (const auto& [at, range] : memory().ranges) count += range.kind >= Range::Kind::kOpened;
  return count;
}

// Holds a stream up until that descriptor is readable.
void fake_hip_block(void* stream, int fd) {
  Stream::of(stream).add([fd] { wait_for_byte(fd); });
}

// Holds the next call of that name up in the same way. The name must stay valid.
void fake_hip_hold(const char* call, int fd) {
  holding_fd = fd;
  call_to_hold = call;
}
int fake_hip_has_held() { return call_to_hold == nullptr; }

// How many of this process's allocations there are, and how many IPC handles it has made.
int fake_hip_allocations() {
  const std::lock_guard lock(memory().mutex);
  int count = 0;
  for (const auto& [at, range] : memory().ranges)
    count += range.kind < Range::Kind::kOpened && at == range.allocation;
  return count;
}
int fake_hip_exports() { return exports; }

Status hipInit(unsigned /*flags*/) {
  ENTER;
  return device_count() > 0 ? 0 : fail(kInvalidDevice);
}
Status hipRuntimeGetVersion(int* version) {
  return *version = (std::getenv("FAKE_HIP_REPAIRED") ? 8 : HIP_MAJOR) * 10'000'000 + 2 * 100'000, 0;
}
Status hipGetLastError() { return std::exchange(last_error, 0); }
const char* hipGetErrorString(Status status) {
  return status == kInjected ? "it was told to fail" : "invalid value";
}
Status hipGetDeviceCount(int* count) { return (*count = device_count()) > 0 ? 0 : fail(hip::kNoDevice); }
Status hipDeviceGetName(char* name, int size, int /*device*/) {
  return std::snprintf(name, size, "Stand-in"), 0;
}
Status hipDeviceGetPCIBusId(char* bus, int size, int device) {
  return std::snprintf(bus, size, "0000:F%d:00.0", device), 0;
}
Status hipDeviceTotalMem(std::size_t* bytes, int /*device*/) { return *bytes = kSpace, 0; }
Status hipGetDevicePropertiesR0600(hip::Properties* properties, int /*device*/) {
  return std::snprintf(properties->architecture, sizeof properties->architecture, "stand-in"), 0;
}
Status hipGetDevice(int* device) { return *device = current_device, 0; }
Status hipSetDevice(int device) {
  ENTER;
  return device >= 0 && device < device_count() ? (current_device = device, 0) : fail(kInvalidDevice);
}

Status hipPointerGetAttribute(void* value, int attribute, void* pointer) {
  LOCKED;
  const auto* found = memory().find(pointer);
  return found && attribute == kPointerDevice ? (*static_cast<int*>(value) = found->second.device, 0)
                                              : fail(kInvalid);
}

Status hipMalloc(void** pointer, std::size_t size) {
  LOCKED;
  const bool segments = std::getenv("FAKE_HIP_SEGMENTS") != nullptr;
  char* base = memory().reserve(size);
  for (std::size_t offset = 0, part = segments ? kSegment : size; offset < size; offset += part) {
    const int fd = memfd_create("stand-in", MFD_CLOEXEC);
    if (ftruncate(fd, static_cast<off_t>(part)) != 0) return fail(kInvalid);
    memory().add(base + offset,
                 {segments ? Range::Kind::kOwnSegment : Range::Kind::kWhole, part, fd, current_device, base});
  }
  return *pointer = base, 0;
}

Status hipFree(void* pointer) {
  LOCKED;
  // Each importer holds a shared lock on the file. A dying one may close its sockets a moment before that.
  const auto* found = memory().find(pointer);
  if (found && !comes_true(1s, [&] { return flock(found->second.fd, LOCK_EX | LOCK_NB) == 0; })) std::abort();
  return memory().remove(pointer, Range::Kind::kWhole, Range::Kind::kOwnSegment);
}
Status hipHostMalloc(void** pointer, std::size_t size, unsigned /*flags*/) {
  ENTER;
  return *pointer = new char[size], 0;
}
Status hipHostRegister(void* pointer, std::size_t size, unsigned /*flags*/) {
  ENTER;
  return pointer && size > 0 ? 0 : fail(kInvalid);
}
Status hipHostUnregister(void* /*pointer*/) { return 0; }
Status hipHostFree(void* pointer) { return delete[] static_cast<char*>(pointer), 0; }

Status hipMemGetAddressRange(void** base, std::size_t* size, void* pointer) {
  LOCKED;
  const auto* found = memory().find(pointer);
  return found ? (*base = found->first, *size = found->second.size, 0) : fail(kInvalid);
}

Status hipMemcpyAsync(void* to, const void* from, std::size_t size, int kind, void* stream) {
  ENTER;
  if (kind != hip::kCopyEitherWay) return fail(kInvalid);
  return Stream::of(stream).add([=] { std::memcpy(bytes_at(to), bytes_at(from), size); });
}

Status hipMemsetD8Async(void* to, unsigned char value, std::size_t size, void* stream) {
  ENTER;
  return Stream::of(stream).add([=] { std::memset(bytes_at(to), value, size); });
}

Status hipIpcGetMemHandle(IpcHandle* handle, void* base) {
  LOCKED;
  const auto* found = memory().find(base);
  if (!found || found->first != base || found->second.kind != Range::Kind::kWhole) return fail(kInvalid);
  const Exported exported{getpid(), found->second.fd, found->second.size, file_of(found->second.fd)};
  ++exports;
  *handle = {};
  std::memcpy(handle->bytes.data(), &exported, sizeof exported);
  return 0;
}

Status hipIpcOpenMemHandle(void** base, IpcHandle handle, unsigned flags) {
  ENTER;
  Exported exported{};
  std::memcpy(&exported, handle.bytes.data(), sizeof exported);
  if (exported.pid == getpid() || flags != kIpcLazyPeerAccess) return fail(kInvalid);
  if (!comes_true(10s, [&] { return is_running(exported.pid); })) return fail(kInvalid);
  const std::lock_guard lock(memory().mutex);
  const std::string path = "/proc/" + std::to_string(exported.pid) + "/fd/" + std::to_string(exported.fd);
  int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file_of(fd) != exported.file) return close(fd), fail(kInvalid);
  flock(fd, LOCK_SH);
  if (std::getenv("FAKE_HIP_WRONG_IPC")) {
    close(std::exchange(fd, memfd_create("stand-in", MFD_CLOEXEC)));
    if (ftruncate(fd, static_cast<off_t>(exported.size)) != 0) return fail(kInvalid);
  }
  char* at = memory().reserve(exported.size);
  memory().add(at, {Range::Kind::kOpened, exported.size, fd, current_device, at});
  return *base = at, 0;
}

Status hipIpcCloseMemHandle(void* base) {
  Stream::wait_for_all();
  LOCKED;
  return memory().remove(base, Range::Kind::kOpened, Range::Kind::kOpened);
}

Status hipMemRetainAllocationHandle(void** segment, void* pointer) {
  LOCKED;
  const auto* found = memory().find(pointer);
  if (!found) return fail(kInvalid);
  const bool mapped = found->second.kind == Range::Kind::kOwnSegment;
  if (std::getenv("FAKE_HIP_REPAIRED"))
    return mapped ? (*segment = as_segment(found->second.fd), 0) : fail(kInvalid);
  if (!mapped) std::abort();
  return *segment = reinterpret_cast<void*>(std::intptr_t{found->second.fd}), 0;  // With no reference.
}

Status hipMemRelease(void* segment) { return close(fd_of(segment)) == 0 ? 0 : fail(kInvalid); }

Status hipMemExportToShareableHandle(void* fd, void* segment, int type, std::uint64_t /*flags*/) {
  ENTER;
  return type == kHandleIsDescriptor ? (*static_cast<int*>(fd) = dup(fd_of(segment)), 0) : fail(kInvalid);
}

Status hipMemImportFromShareableHandle(void** segment, void* handle, int type) {
  ENTER;
  *segment = as_segment(fd_of(handle));
  return type == kHandleIsDescriptor && fd_of(*segment) >= 0 ? 0 : fail(kInvalid);
}

Status hipMemAddressReserve(void** base, std::size_t size, std::size_t /*alignment*/, void* /*hint*/,
                            std::uint64_t /*flags*/) {
  LOCKED;
  return *base = memory().reserve(size), 0;
}

Status hipMemAddressFree(void* base, std::size_t /*size*/) {
  LOCKED;
  return memory().find(base) ? fail(kInvalid) : 0;
}

Status hipMemMap(void* at, std::size_t size, std::size_t offset, void* segment, std::uint64_t /*flags*/) {
  LOCKED;
  if (offset != 0 || size != kSegment) return fail(kInvalid);
  char* base = static_cast<char*>(at);
  memory().add(base, {Range::Kind::kMapped, size, fd_of(as_segment(fd_of(segment))), current_device, base},
               PROT_NONE);
  return 0;
}

Status hipMemUnmap(void* at, std::size_t /*size*/) {
  LOCKED;
  return memory().remove(at, Range::Kind::kMapped, Range::Kind::kMapped);
}

Status hipMemSetAccess(void* at, std::size_t size, const AccessRights* rights, std::size_t count) {
  ENTER;
  if (count != 1 || rights->device != current_device) return fail(kInvalid);
  return mprotect(bytes_at(at), size, PROT_READ | PROT_WRITE) == 0 ? 0 : fail(kInvalid);
}

#if HIP_MAJOR >= 7
// That is no dma-buf, so a card refuses it.
Status hipMemGetHandleForAddressRange(void* fd, void* at, std::size_t /*size*/, int type,
                                      std::uint64_t /*flags*/) {
  LOCKED;
  const auto* found = memory().find(at);
  return found && type == kRangeAsDmaBuf ? (*static_cast<int*>(fd) = dup(found->second.fd), 0)
                                         : fail(kInvalid);
}
#endif

Status hipStreamCreateWithPriority(void** stream, unsigned /*flags*/, int priority) {
  ENTER;
  return *stream = new Stream(priority), 0;
}
Status hipStreamDestroy(void* /*stream*/) { return 0; }
Status hipStreamSynchronize(void* stream) {
  Stream::of(stream).is_idle(true);
  ENTER;
  return 0;
}
Status hipStreamQuery(void* stream) {
  ENTER;
  return Stream::of(stream).is_idle(false) ? 0 : fail(kNotReady);
}

Status hipStreamWaitEvent(void* stream, void* event, unsigned /*flags*/) {
  ENTER;
  return Stream::of(stream).add([recorded = *static_cast<Event*>(event)] { recorded.wait(); });
}

Status hipLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  ENTER;
  return Stream::of(stream).add([=] { function(argument); });
}

Status hipEventCreateWithFlags(void** event, unsigned /*flags*/) {
  ENTER;
  return *event = new Event, 0;
}
Status hipEventDestroy(void* event) { return delete static_cast<Event*>(event), 0; }

Status hipEventRecord(void* event, void* stream) {
  ENTER;
  const auto reached = std::make_shared<std::promise<void>>();
  *static_cast<Event*>(event) = reached->get_future();
  return Stream::of(stream).add([reached] { reached->set_value(); });
}

// An image is its size, and then a shared library. See compiler.cpp.
Status hipModuleLoadData(void** module, const void* image) {
  ENTER;
  std::size_t size = 0;
  std::memcpy(&size, image, sizeof size);
  const int fd = memfd_create("kernels", MFD_CLOEXEC);
  if (write(fd, static_cast<const char*>(image) + sizeof size, size) < 0) return fail(kInvalid);
  *module = dlopen(("/proc/self/fd/" + std::to_string(fd)).c_str(), RTLD_NOW);
  return *module ? 0 : fail(kInvalid);
}

Status hipModuleGetFunction(void** kernel, void* module, const char* name) {
  ENTER;
  return (*kernel = dlsym(module, (std::string("bind_") + name).c_str())) ? 0 : fail(kInvalid);
}

Status hipModuleLaunchKernel(void* kernel, unsigned blocks, unsigned /*grid_y*/, unsigned /*grid_z*/,
                             unsigned threads, unsigned /*block_y*/, unsigned /*block_z*/,
                             unsigned /*shared_bytes*/, void* stream, void** arguments, void** /*extra*/) {
  ENTER;
  using Run = void (*)(void* bound, unsigned blocks, unsigned threads);
  Run run = nullptr;
  void* bound =
      reinterpret_cast<void* (*)(void**, void* (*)(const void*), Run*)>(kernel)(arguments, bytes_at, &run);
  return Stream::of(stream).add([=] { run(bound, blocks, threads); });
}
}
