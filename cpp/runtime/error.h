// Error reporting without exceptions, allocation or the C library.
#ifndef JAXSPLICE_RUNTIME_ERROR_H_
#define JAXSPLICE_RUNTIME_ERROR_H_

#include <stddef.h>
#include <stdint.h>

namespace jaxsplice::runtime {

// Bytes that need not end in a NUL.
struct Text {
  const char* data;
  size_t size;

  bool equals(const char* other) const {
    for (size_t i = 0; i < size; ++i) {
      if (other[i] == '\0' || other[i] != data[i]) return false;
    }
    return other[size] == '\0';
  }
};

// Prints as "float32[3,4]".
struct ArrayType {
  uint32_t dtype;
  const int64_t* dims;
  uint32_t rank;
};

// Collects the message of a failure. A function that takes one returns false or null exactly when
// it has written to it.
class Error {
 public:
  // Writes the parts, and returns false so that a caller can `return error.fail(...)`.
  template <class... Part>
  __attribute__((cold, noinline)) bool fail(Part... parts) {
    (print(parts), ...);
    return false;
  }

  // Whether work that overlaps this has failed, so that going on is pointless.
  virtual bool failed_elsewhere() const { return false; }

  // Gives the failure that was just written one of XLA's status codes.
  virtual void set_code(int) {}

 protected:
  ~Error() = default;
  virtual void write(Text text) = 0;

 private:
  void print(Text text) { write(text); }
  void print(const char* text);
  void print(ArrayType type);
  void print(int64_t number);
};

// Keeps as much of the message as fits in `size` bytes, which is at least 1, with a final NUL.
class StoredError final : public Error {
 public:
  StoredError(char* data, size_t size) : next_(data), left_(size - 1) { *next_ = '\0'; }

 private:
  void write(Text text) override {
    for (size_t i = 0; i < text.size && left_ > 0; ++i, --left_) {
      *next_++ = text.data[i] != '\0' ? text.data[i] : '?';
    }
    *next_ = '\0';
  }

  char* next_;
  size_t left_;
};

}  // namespace jaxsplice::runtime

#endif  // JAXSPLICE_RUNTIME_ERROR_H_
