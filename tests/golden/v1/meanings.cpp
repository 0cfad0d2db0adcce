// The source of libmeanings-x86_64.so.gz, which describes a struct, an enum, a key and a state as
// kernel ABI 1 does, and must never be rebuilt.
#include <jaxsplice/random.h>
#include <jaxsplice/state.h>

enum class Sign { plus = 1, minus = -1 };
JAXSPLICE_ENUM(Sign, Sign::plus, Sign::minus);

struct Line {
  float slope;
  Sign sign;
  JAXSPLICE_FIELDS(slope, sign);
};

Line keep(Line line) { return line; }
JAXSPLICE_STATE(keep, "line", keep);

float draw(jaxsplice::Key key, Line line, jaxsplice::State<Line> kept, Sign sign) {
  const float uniform = jaxsplice::Random(key).uniform<float>();
  return uniform + line.slope * float(line.sign) + kept->slope * float(sign);
}
JAXSPLICE_KERNEL(draw, "(),()->(); kept, sign=minus", draw);
