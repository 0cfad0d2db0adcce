// The message of a failure in generated code, with its numbers put in. It needs no C library.
#ifndef JAXSPLICE_DETAIL_TILE_MESSAGE_H_
#define JAXSPLICE_DETAIL_TILE_MESSAGE_H_

#include "vector.h"

namespace jaxsplice::tile {

inline constexpr int kMessageBytes = 2048;

// Each byte 1 in `text` stands for the next of the `count` numbers.
inline void write_message(char* message, const char* text, const int64_t* numbers, int count) {
  constexpr int kDigits = 20;  // and a sign
  char* next = message;
  for (; *text != '\0' && next + kDigits + 2 < message + kMessageBytes; ++text) {
    if (*text != '\1' || count-- <= 0) {
      *next++ = *text;
      continue;
    }
    const int64_t number = *numbers++;
    uint64_t rest = number < 0 ? 0 - static_cast<uint64_t>(number) : static_cast<uint64_t>(number);
    if (number < 0) *next++ = '-';
    char digits[kDigits];
    int length = 0;
    do {
      digits[length++] = static_cast<char>('0' + rest % 10);
    } while ((rest /= 10) != 0);
    while (length > 0) *next++ = digits[--length];
  }
  *next = '\0';
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_MESSAGE_H_
