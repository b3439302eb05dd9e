/* The stored number format, and an exponential that compilers vectorise. Arithmetic is always fp32. */

#include <stdint.h>
#include <string.h>

typedef int64_t count;

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

#ifdef BF16
typedef uint16_t stored;
static inline float load(stored value) { return from_bits((uint32_t)value << 16); }
static inline stored store(float value) { /* To the nearest, ties to even. */
    uint32_t bits = to_bits(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float stored;
static inline float load(stored value) { return value; }
static inline stored store(float value) { return value; }
#endif

/* e^x as 2^n e^r with |r| <= ln(2)/2. Below e^-60 it is 0, which keeps slow subnormals out of products. */
static inline float exponential(float x) {
    const float rounder = 0x1.8p23f; /* Adding this leaves the nearest integer in the low bits. */
    float bounded = x > 88 ? 88 : x < -60 ? -60 : x;
    float shifted = bounded * 1.44269504f + rounder, n = shifted - rounder;
    float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    return x < -60 ? 0 : series * from_bits((to_bits(shifted) + 127) << 23);
}
