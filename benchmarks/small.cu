#include <jaxsplice/kernel.h>

JAXSPLICE_HOST_DEVICE void increment(float x, float& y) { y = x + 1; }
JAXSPLICE_KERNEL(increment, "()->()", increment);
