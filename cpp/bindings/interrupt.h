// Carrying a KeyboardInterrupt across XLA, which turns every failure into an error of its own.
#ifndef JAXSPLICE_BINDINGS_INTERRUPT_H_
#define JAXSPLICE_BINDINGS_INTERRUPT_H_

#include <cstdint>

namespace jaxsplice::bindings {

void set_main_thread(unsigned long ident);

// Needs no GIL.
bool on_main_thread();
unsigned long main_thread_ident();  // its pthread_t

// Has the main thread raise KeyboardInterrupt, in place of the error of the call that is about to
// fail. Needs the GIL, and no more Python may run on this thread before that call returns.
void forward_interrupt();

// The host::InterruptPolicy. A program that has its own handler for Ctrl-C may want the loop to go
// on, so off the main thread it then takes a second Ctrl-C.
bool should_stop(uint32_t interrupts);

}  // namespace jaxsplice::bindings

#endif  // JAXSPLICE_BINDINGS_INTERRUPT_H_
