// The brightness of a supernova that the decay of nickel powers, in Arnett's model.
#include <jaxsplice/autodiff.h>

// In 10^43 erg/s, for a solar mass of nickel. It decays to cobalt, and that to iron.
template <class T>
T heating(T day) {
  return 6.45 * exp(-day / 8.8) + 1.45 * exp(-day / 111.3);
}

// Heat takes about `diffusion` days to leave the ejecta. The integral is by Simpson's rule.
template <class T>
void luminosity(T day, T nickel, T diffusion, T explosion, T& light) {
  const T age = day - explosion;
  light = 0;
  if (age <= 0) return;
  const int steps = 2 * int(ceil(min(age, 500)));
  const T step = age / steps, rate = 1 / (diffusion * diffusion);
  for (int k = 1; k <= steps; ++k) {
    const T then = k * step;
    const int weight = k == steps ? 1 : k % 2 == 1 ? 4 : 2;
    light += weight * heating(then) * then * exp((then * then - age * age) * rate);
  }
  light *= nickel * 2 * rate * step / 3;
}
JAXSPLICE_DIFFERENTIABLE(luminosity, "(),(),(),()->()", luminosity);
