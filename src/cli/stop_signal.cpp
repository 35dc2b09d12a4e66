#include "cli/stop_signal.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>

#include "base/error.h"

namespace sluice {
namespace {

// A handler may touch only lock-free atomics and a few calls, sem_post among them.
std::atomic<bool> stop_asked = false;
sem_t stop_posted;

void note_stop(int /*signal*/) {
  stop_asked = true;
  sem_post(&stop_posted);
}

}  // namespace

void catch_stop_signals() {
  sem_init(&stop_posted, 0, 0);
  struct sigaction action{};
  action.sa_handler = note_stop;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  sigaction(SIGINT, &action, nullptr);
  // In `sluice serve 2>&1 | tee log`, Ctrl-C ends the reader first, and the next log line must not end us.
  std::signal(SIGPIPE, SIG_IGN);
}

void throw_if_stopped() {
  if (stop_asked) throw Interrupted();
}

void wait_for_stop_signal() {
  while (!stop_asked) sem_wait(&stop_posted);
}

}  // namespace sluice
