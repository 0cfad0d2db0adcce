// Noticing Ctrl-C from a thread that does not handle signals.
#ifndef JAXSPLICE_HOST_SIGNALS_H_
#define JAXSPLICE_HOST_SIGNALS_H_

#include <cstdint>

namespace jaxsplice::host {

// How many times SIGINT has arrived while it was being counted. Each call puts the counter in
// front of the process's handler, if it is not there already. That handler still runs.
uint32_t count_interrupts();

// Decides whether a long run should stop, given the interrupts since it first asked.
using InterruptPolicy = bool (*)(uint32_t interrupts);
void set_interrupt_policy(InterruptPolicy policy);
InterruptPolicy interrupt_policy();

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_SIGNALS_H_
