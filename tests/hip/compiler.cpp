// A stand-in for hipRTC. It compiles the real kernels for the host, where a block's threads are coroutines.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace {

constexpr const char* kPrelude = R"(
#include <ucontext.h>
#define __device__
#define __shared__ static thread_local
struct Index { unsigned x; };
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;
struct Thread { ucontext_t context; void* place[5]; bool started, ended; char stack[16384]; };
static thread_local Thread* threads;
static thread_local void* scheduler[5];
struct Call { virtual void operator()() = 0; virtual ~Call() {} };
static thread_local Call* running;
// Unlike swapcontext, these make no system call.
[[gnu::noinline]] static void jump(void** place) { __builtin_longjmp(place, 1); }
[[gnu::noinline]] static void __syncthreads() { if (!__builtin_setjmp(threads[threadIdx.x].place)) jump(scheduler); }
[[gnu::noinline]] static void resume(Thread* thread) {
  if (__builtin_setjmp(scheduler)) return;
  if (thread->started) jump(thread->place);
  thread->started = true;
  setcontext(&thread->context);
}
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
static void atomicMax(unsigned* at, unsigned value) { *at = max(*at, value); }
static void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }

static void run(void* call, unsigned blocks, unsigned count) {
  running = (Call*)call, threads = new Thread[count], gridDim.x = blocks, blockDim.x = count;
  for (Thread* thread = threads; thread < threads + count; ++thread) {
    getcontext(&thread->context);
    thread->context.uc_stack = {thread->stack, 0, sizeof thread->stack};
    thread->started = false;
    makecontext(&thread->context, [] { for (;;) (*running)(), threads[threadIdx.x].ended = true, __syncthreads(); }, 0);
  }
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (Thread* thread = threads; thread < threads + count; ++thread) thread->ended = false;
    for (unsigned ended = 0; ended < count;) {
      for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) {
        resume(threads + threadIdx.x);
        ended += threads[threadIdx.x].ended;
      }
      if (ended % count != 0) __builtin_trap();  // Only some have reached a barrier.
    }
  }
  delete[] threads;
  delete running;
}

using Translate = void* (*)(const void*);
template <class T> T take(T* value, Translate translate) {
  T copy = *value;
  if (__is_class(T))  // Its members may be device addresses. Any other word comes back as it is.
    for (void** word = (void**)&copy; word < (void**)(&copy + 1); ++word) *word = translate(*word);
  return copy;
}
template <class T> T* take(T** pointer, Translate translate) { return (T*)translate(*pointer); }
template <class... Arguments> struct Binder {
  Call* call;
  Binder(void (*kernel)(Arguments...), Arguments... arguments) {
    auto work = [=] { kernel(arguments...); };
    struct Bound : Call {
      decltype(work) what;
      Bound(decltype(work) given) : what(given) {}
      void operator()() override { what(); }
    };
    call = new Bound(work);
  }
};
template <class... Arguments> Call* bind(void (*kernel)(Arguments...), void** next, Translate translate) {
  return Binder<Arguments...>{kernel, take((Arguments*)*next++, translate)...}.call;
}
)";

// The preprocessor runs first, since macros make some of the kernels.
constexpr const char* kScript = R"(
g++ -E -P source.cpp -o expanded.cpp &&
grep -oP '__global__ void \K\w+' expanded.cpp |
  sed 's/.*/extern "C" void* bind_&(void** a, Translate t, decltype(run)** r) { *r = run; return bind(&, a, t); }/' >binders.cpp &&
cat expanded.cpp binders.cpp | g++ -std=c++20 -O1 -fno-strict-aliasing -fcf-protection=none -ffp-contract=off -D__global__= -shared -fPIC -x c++ - -o image
)";

struct Program {
  std::string source;
  std::string image;
  std::string log;
};

std::string contents(const std::filesystem::path& path) {
  std::ostringstream all;
  all << std::ifstream(path).rdbuf();
  return all.str();
}

}  // namespace

extern "C" {

int hiprtcCreateProgram(Program** program, const char* source, const char* /*name*/, int /*count*/,
                        const char* const* /*headers*/, const char* const* /*names*/) {
  return *program = new Program{source}, 0;
}

int hiprtcCompileProgram(Program* program, int /*count*/, const char* const* /*options*/) {
  const char* temporary = std::getenv("TMPDIR");
  const std::string parent = temporary && *temporary ? temporary : "/tmp";
  std::string folder = parent + "/stand-in-XXXXXX";
  if (!mkdtemp(folder.data())) return 1;
  std::ofstream(folder + "/source.cpp") << kPrelude << program->source;
  const std::string enter = R"(cd "${TMPDIR:-/tmp}")" + folder.substr(parent.size()) + " || exit; ";
  // NOLINTNEXTLINE(bugprone-command-processor): all of the command is ours.
  const int status = std::system((enter + "exec 2>log; " + kScript).c_str());
  const std::string library = contents(folder + "/image");
  const std::size_t size = library.size();
  program->image = std::string(reinterpret_cast<const char*>(&size), sizeof size) + library;
  program->log = contents(folder + "/log");
  std::filesystem::remove_all(folder);
  return status;
}

int hiprtcGetCodeSize(Program* program, std::size_t* size) { return *size = program->image.size(), 0; }
int hiprtcGetCode(Program* program, char* bytes) { return program->image.copy(bytes, std::string::npos), 0; }
int hiprtcGetProgramLogSize(Program* program, std::size_t* size) { return *size = program->log.size(), 0; }
int hiprtcGetProgramLog(Program* program, char* text) {
  return program->log.copy(text, std::string::npos), 0;
}
int hiprtcDestroyProgram(Program** program) { return delete *program, 0; }
}
