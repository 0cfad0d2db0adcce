// How generated code fails a call on a CPU.
#ifndef JAXSPLICE_DETAIL_TILE_REPORT_H_
#define JAXSPLICE_DETAIL_TILE_REPORT_H_

#include "../../context.h"
#include "message.h"

namespace jaxsplice::tile {

__attribute__((cold, noinline)) inline void report(Context& context, const char* text,
                                                   const int64_t* numbers, int count) {
  char message[kMessageBytes];
  write_message(message, text, numbers, count);
  context.fail(static_cast<const char*>(message));
}

}  // namespace jaxsplice::tile

#endif  // JAXSPLICE_DETAIL_TILE_REPORT_H_
