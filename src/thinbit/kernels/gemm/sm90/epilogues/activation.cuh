// x / 2 * (1 + tanh(x * (linear + cubic * x^2 + quintic * x^4))). ACTIVATIONS in __init__.py has the coefficients.
#pragma once

struct Activation {
    float linear, cubic, quintic;

    // Times twice `half_factor`.
    __device__ float operator()(float value, float half_factor = 0.5f) const {
        const float square = fminf(value * value, 64.0f);  // tanh is 1 by then, and the polynomial would turn back
        const float half = value * half_factor;
        return fmaf(half, fast_tanh(value * fmaf(fmaf(quintic, square, cubic), square, linear)), half);
    }
};
