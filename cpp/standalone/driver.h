// The main program with which artifact.run calls a library. It reads the inputs from its standard
// input, and writes the outputs to its standard output, or a message to its standard error.
#ifndef JAXSPLICE_STANDALONE_DRIVER_H_
#define JAXSPLICE_STANDALONE_DRIVER_H_

#include <stddef.h>

int drive();

#ifdef __hexagon__
// There is no C library, so this makes Linux's system calls itself.
static long system_call(long number, long first, const void* second, size_t third) {
  register long r0 __asm__("r0") = first;
  register const void* r1 __asm__("r1") = second;
  register size_t r2 __asm__("r2") = third;
  register long r6 __asm__("r6") = number;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r1), "r"(r2), "r"(r6) : "memory");
  return r0;
}
static long read(int file, void* data, size_t size) { return system_call(63, file, data, size); }
static long write(int file, void* data, size_t size) { return system_call(64, file, data, size); }

extern "C" {
extern void (*__init_array_start[])(), (*__init_array_end[])();
void* __dso_handle;
int __cxa_atexit(void (*)(void*), void*, void*) { return 0; }
void _start() {
  for (auto** constructor = __init_array_start; constructor != __init_array_end; ++constructor) {
    (*constructor)();
  }
  system_call(94, drive(), nullptr, 0);
}
}
#else
#include <unistd.h>

int main() { return drive(); }
#endif

// Moves all the bytes, or returns false.
inline bool transfer(int file, const void* data, size_t size) {
  for (char* next = static_cast<char*>(const_cast<void*>(data)); size > 0;) {
    const long moved = file == 0 ? read(file, next, size) : write(file, next, size);
    if (moved <= 0) return false;
    next += moved;
    size -= static_cast<size_t>(moved);
  }
  return true;
}

#endif  // JAXSPLICE_STANDALONE_DRIVER_H_
