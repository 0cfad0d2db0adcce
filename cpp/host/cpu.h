// What the CPU that runs this process can do.
#ifndef JAXSPLICE_HOST_CPU_H_
#define JAXSPLICE_HOST_CPU_H_

#include <string>
#include <vector>

namespace jaxsplice::host {

// The optional instruction sets that are usable here, under the compilers' names for them.
std::vector<std::string> cpu_features();

// The number of cores that this process may run on.
int usable_cores();

// How the calling thread rounds floats, and whether it flushes them, when one of these is made.
class FloatMode {
 public:
#if defined(__x86_64__)
  FloatMode() : vector_(__builtin_ia32_stmxcsr()) { asm volatile("fnstcw %0" : "=m"(x87_)); }
  void restore() const {
    __builtin_ia32_ldmxcsr(vector_);
    asm volatile("fldcw %0" : : "m"(x87_));
  }

 private:
  unsigned vector_;
  unsigned short x87_;
#else
  FloatMode() { asm volatile("mrs %0, fpcr" : "=r"(control_)); }
  void restore() const { asm volatile("msr fpcr, %0" : : "r"(control_)); }

 private:
  unsigned long control_;
#endif
};

// XLA's threads flush subnormal numbers to zero. While one of these lives, its thread does not.
class GradualUnderflow {
 public:
  GradualUnderflow() : saved_(read()) {
    if (saved_ & kFlushBits) write(saved_ & ~kFlushBits);
  }
  GradualUnderflow(const GradualUnderflow&) = delete;
  ~GradualUnderflow() {
    if (saved_ & kFlushBits) write(saved_);
  }

 private:
#if defined(__x86_64__)
  using Word = unsigned;
  static constexpr Word kFlushBits = 0x8040;  // FTZ and DAZ in MXCSR
  static Word read() { return __builtin_ia32_stmxcsr(); }
  static void write(Word word) { __builtin_ia32_ldmxcsr(word); }
#elif defined(__aarch64__)
  using Word = unsigned long;
  static constexpr Word kFlushBits = 1 << 24;  // FZ in FPCR
  static Word read() {
    Word word;
    asm volatile("mrs %0, fpcr" : "=r"(word));
    return word;
  }
  static void write(Word word) { asm volatile("msr fpcr, %0" : : "r"(word)); }
#else
#error "jaxsplice runs on x86-64 and aarch64"
#endif

  Word saved_;
};

}  // namespace jaxsplice::host

#endif  // JAXSPLICE_HOST_CPU_H_
