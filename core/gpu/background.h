// Some of a driver's calls block for long. HIP's IPC open waits 10 s for an exporter that is dead or frozen,
// and its IPC close and its free wait for every stream of the device.
#pragma once

#include <functional>
#include <memory>

namespace viceroy::gpu {

// Runs such calls in order, on a thread that exists only while there are some. Those that were posted still
// run after this object has gone. None starts once the process is exiting, since the driver is torn down
// then.
class BackgroundCalls {
 public:
  BackgroundCalls();

  // `call` must not throw. What it has captured is destroyed on that thread too.
  void post(std::function<void()> call);

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

}  // namespace viceroy::gpu
