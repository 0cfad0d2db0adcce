// The little that a standalone library needs from its processor.
#ifndef JAXSPLICE_STANDALONE_PROCESSOR_H_
#define JAXSPLICE_STANDALONE_PROCESSOR_H_

#include <stdint.h>

namespace jaxsplice::standalone {

// While it lives, subnormal numbers count as zero, as on XLA's threads. Hexagon has no such mode.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(get()) { set(saved_ | kBits); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kBits = 0x8040;
  static uint64_t get() { return __builtin_ia32_stmxcsr(); }
  static void set(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kBits = 1 << 24;
  static uint64_t get() {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#else
  static constexpr uint64_t kBits = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  uint64_t saved_;
};

#ifdef __hexagon__
// Kernels have no exceptions here, so one that is refused scratch would go on with a null pointer.
// These are setjmp and longjmp, which a DSP's loader may not offer.
struct Escape {
  uint64_t registers[8];
};

__attribute__((naked, noinline, returns_twice)) static int mark(Escape*) {
  __asm__(
      "memd(r0+#0) = r17:16\n memd(r0+#8) = r19:18\n memd(r0+#16) = r21:20\n"
      "memd(r0+#24) = r23:22\n memd(r0+#32) = r25:24\n memd(r0+#40) = r27:26\n"
      "memd(r0+#48) = r29:28\n memd(r0+#56) = r31:30\n r0 = #0\n jumpr r31\n");
}

__attribute__((naked, noinline)) static void escape(Escape*) {
  __asm__(
      "r17:16 = memd(r0+#0)\n r19:18 = memd(r0+#8)\n r21:20 = memd(r0+#16)\n"
      "r23:22 = memd(r0+#24)\n r25:24 = memd(r0+#32)\n r27:26 = memd(r0+#40)\n"
      "r29:28 = memd(r0+#48)\n r31:30 = memd(r0+#56)\n r0 = #1\n jumpr r31\n");
}
#else
struct Escape {};
inline int mark(Escape*) { return 0; }
inline void escape(Escape*) {}
#endif

}  // namespace jaxsplice::standalone

#endif  // JAXSPLICE_STANDALONE_PROCESSOR_H_
