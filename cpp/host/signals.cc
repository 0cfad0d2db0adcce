#include "host/signals.h"

#include <signal.h>

#include <atomic>

namespace jaxsplice::host {
namespace {

std::atomic<uint32_t> interrupts{0};
std::atomic<void (*)(int)> wrapped{nullptr};
std::atomic<InterruptPolicy> policy{nullptr};

void on_interrupt(int signal) {
  wrapped.load()(signal);
  ++interrupts;
}

}  // namespace

uint32_t count_interrupts() {
  struct sigaction action;
  if (sigaction(SIGINT, nullptr, &action) != 0 || (action.sa_flags & SA_SIGINFO) ||
      action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    return interrupts;
  }
  // Only ever one function is wrapped, because a later one might call this one in its turn.
  void (*first)(int) = nullptr;
  if (wrapped.compare_exchange_strong(first, action.sa_handler) || first == action.sa_handler) {
    action.sa_handler = on_interrupt;
    sigaction(SIGINT, &action, nullptr);
  }
  return interrupts;
}

void set_interrupt_policy(InterruptPolicy chosen) { policy = chosen; }

InterruptPolicy interrupt_policy() { return policy; }

}  // namespace jaxsplice::host
