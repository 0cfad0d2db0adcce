#include "runtime/signature.h"

namespace jaxsplice::runtime {
namespace {

bool is_space(char c) { return static_cast<unsigned char>(c) <= ' '; }

// Steps through the dimensions of a signature, each with what the module declares for it. A formula
// counts as a name of its own.
class Dimensions {
 public:
  Dimensions(const char* signature, const KernelCall& call) : next_(signature), call_(call) {}

  bool advance() {
    while (!at_end()) {
      if (!inside_ || is_space(*next_) || *next_ == ',' || *next_ == ')') {
        punctuate(*next_++);
        continue;
      }
      read_word();
      if (to_skip_ > 0 || param_ >= call_.num_arrays) continue;
      const uint32_t rank = call_.overload->params[param_].rank;
      if (axis_ >= rank) continue;
      const Array& type = call_.operands[param_].fixed;
      declared = type.dims[type.rank - rank + axis_++];
      return true;
    }
    return false;
  }

  Text word = {};
  int64_t declared = 0;

 private:
  bool at_end() const { return *next_ == '\0' || *next_ == ';'; }

  void punctuate(char c) {
    if (c == '(') inside_ = true;
    if (c == ')') close();
    if (c == '>') to_skip_ = in_place_;  // their results have no parameter
  }

  void read_word() {
    word = {next_, 0};
    for (int depth = 0; !at_end() && (depth > 0 || (*next_ != ',' && *next_ != ')')); ++next_) {
      depth += (*next_ == '(') - (*next_ == ')');
      if (!is_space(*next_)) word.size = static_cast<size_t>(next_ - word.data) + 1;
    }
  }

  void close() {
    inside_ = false;
    axis_ = 0;
    if (to_skip_ > 0) {
      --to_skip_;
    } else if (param_ < call_.num_arrays) {
      in_place_ += call_.overload->params[param_++].kind == JAXSPLICE_PARAM_INOUT;
      const jaxsplice_meaning* meanings = meanings_of(*call_.overload);
      while (meanings && param_ < call_.num_arrays && meanings[param_].place > 0) ++param_;
    }
  }

  const char* next_;
  const KernelCall& call_;
  bool inside_ = false;
  uint32_t param_ = 0, axis_ = 0, in_place_ = 0, to_skip_ = 0;
};

bool same(Text a, Text b) {
  size_t i = 0;
  while (i < a.size && i < b.size && a.data[i] == b.data[i]) ++i;
  return i == a.size && i == b.size;
}

// -1 for a name.
int64_t number_in(Text word) {
  int64_t number = 0;
  for (size_t i = 0; i < word.size; ++i) {
    if (i == 18 || word.data[i] < '0' || word.data[i] > '9') return -1;
    number = number * 10 + (word.data[i] - '0');
  }
  return number;
}

}  // namespace

const jaxsplice_meaning* meanings_of(const jaxsplice_overload& overload) {
  if (!(overload.flags & JAXSPLICE_OVERLOAD_MEANINGS)) return nullptr;
  return reinterpret_cast<const jaxsplice_meaning* const*>(overload.params)[-1];
}

bool fits_signature(const char* signature, const KernelCall& call) {
  for (Dimensions dim(signature, call); dim.advance();) {
    int64_t expected = number_in(dim.word);
    if (expected < 0) {
      Dimensions first(signature, call);
      while (first.advance() && !same(first.word, dim.word)) {
      }
      expected = first.declared;
    }
    if (dim.declared != expected) return false;
  }
  return true;
}

}  // namespace jaxsplice::runtime
