// XLA's threads flush subnormal floats to zero, which existing code was not written for.
#ifndef JAXSPLICE_DETAIL_SUBNORMALS_H_
#define JAXSPLICE_DETAIL_SUBNORMALS_H_

namespace jaxsplice::detail {

// While one of these lives, its thread computes with subnormals.
class KeptSubnormals {
 public:
  KeptSubnormals() { set_mode(saved_ & ~kFlushBits); }
  KeptSubnormals(const KeptSubnormals&) = delete;
  ~KeptSubnormals() { set_mode(saved_); }

 private:
#if defined(__x86_64__)
  using Mode = unsigned;
  static constexpr Mode kFlushBits = 0x8040;
  static void get_mode(Mode& mode) { __asm__ volatile("stmxcsr %0" : "=m"(mode)); }
  static void set_mode(Mode mode) { __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
  using Mode = unsigned long;
  static constexpr Mode kFlushBits = 1 << 24;
  static void get_mode(Mode& mode) { __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); }
  static void set_mode(Mode mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else  // Hexagon never flushes them
  using Mode = unsigned;
  static constexpr Mode kFlushBits = 0;
  static void get_mode(Mode& mode) { mode = 0; }
  static void set_mode(Mode) {}
#endif

  static Mode mode() {
    Mode current;
    get_mode(current);
    return current;
  }

  const Mode saved_ = mode();
};

}  // namespace jaxsplice::detail

#endif  // JAXSPLICE_DETAIL_SUBNORMALS_H_
