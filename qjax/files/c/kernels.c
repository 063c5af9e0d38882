/* The kernels of exported models. A model's file gets the parts that it calls, and those that they
 * name after the colon. Images are NHWC. Sums are unsigned, so that no input can overflow them. */
#include <stdint.h>

/* part arithmetic: */
/* C leaves >> of a negative number to the compiler. Compilers turn this into one shift. */
static inline int64_t shift_down(int64_t value, int32_t bits) {
  return value < 0 ? ~(~value >> bits) : value >> bits;
}

/* part clamp: */
typedef struct {
  int32_t zero_point, low, high;
} Codes;

static inline int8_t to_code(int64_t steps, Codes codes) {
  const int64_t code = steps + codes.zero_point;
  return (int8_t)(code < codes.low ? codes.low : code > codes.high ? codes.high : code);
}

/* part rescale: arithmetic */
typedef struct {
  int32_t multiplier, shift;
} Factor;

/* sum * multiplier / 2^shift, rounded first to 31 bits and then to a whole number. */
static inline int64_t rescale(int32_t sum, Factor factor) {
  const int64_t first = factor.shift <= 31 ? 0 : sum < 0 ? -0x40000000 : 0x40000000;
  const int64_t half = (int64_t)1 << (factor.shift - 1);
  return shift_down((int64_t)sum * factor.multiplier + first + half, factor.shift);
}

/* part rescale_wide: */
typedef struct {
  uint32_t high, low; /* The words of a 53-bit multiplier. */
  int32_t shift;      /* Beyond 32. */
} WideFactor;

/* The product is rounded to 53 bits, as IEEE 754 binary64 does, and then away from zero. The first
 * rounding only matters where it lifts the product onto a tie, as adding half its last bit does. */
static int64_t rescale_wide(int32_t sum, WideFactor factor) {
  const uint64_t size = (uint64_t)(sum < 0 ? -(int64_t)sum : sum);
  const uint64_t high = size * factor.high, low = size * factor.low;
  uint64_t last_bit = 1, product;
  for (uint64_t excess = (high + (low >> 32)) >> 21; excess; excess >>= 1) last_bit <<= 1;
  product = high + ((low + (last_bit >> 1)) >> 32);
  product = (product + ((uint64_t)1 << (factor.shift - 1))) >> factor.shift;
  return sum < 0 ? -(int64_t)product : (int64_t)product;
}

/* part to_signed: */
static inline int32_t to_signed(uint32_t sum) {
  return sum <= 0x7FFFFFFFu ? (int32_t)sum : -(int32_t)~sum - 1;
}

/* part dots: */
#define BLOCK 4 /* Output channels that share each load of the input. */

typedef struct {
  int32_t channels, channel_step; /* Up to BLOCK, and the bytes between their weights. */
  int32_t rows, x_step, w_step, length;
  int16_t zero_point;
} Dots;

#define ADD_TO_ONE(i) s0 += (uint32_t)((int32_t)(int16_t)(x[i] - zero_point) * w0[i]);
#define ADD_TO_FOUR(i)                                   \
  {                                                      \
    const int32_t code = (int16_t)(x[i] - zero_point);   \
    s0 += (uint32_t)(code * w0[i]);                      \
    s1 += (uint32_t)(code * w1[i]);                      \
    s2 += (uint32_t)(code * w2[i]);                      \
    s3 += (uint32_t)(code * w3[i]);                      \
  }

/* Adds the products of some rows of codes to the sum of each channel. At -O2, GCC vectorizes only
 * a loop that is known to leave no remainder, and forgets that knowledge if it inlines this. */
#if defined(__GNUC__)
__attribute__((noinline))
#endif
static void dots(const Dots *d, const int8_t *codes, const int8_t *weights, uint32_t *sums) {
  const int32_t length = d->length, whole = length & ~(int32_t)15;
  const int16_t zero_point = d->zero_point;
  if (d->channels == BLOCK) {
    uint32_t s0 = sums[0], s1 = sums[1], s2 = sums[2], s3 = sums[3];
    for (int32_t row = 0; row < d->rows; row++) {
      const int8_t *x = codes + row * d->x_step, *w0 = weights + row * d->w_step;
      const int8_t *w1 = w0 + d->channel_step, *w2 = w1 + d->channel_step;
      const int8_t *w3 = w2 + d->channel_step;
      for (int32_t i = 0; i < whole; i++) ADD_TO_FOUR(i)
      for (int32_t i = whole; i < length; i++) ADD_TO_FOUR(i)
    }
    sums[0] = s0, sums[1] = s1, sums[2] = s2, sums[3] = s3;
    return;
  }
  for (int32_t c = 0; c < d->channels; c++) {
    uint32_t s0 = sums[c];
    for (int32_t row = 0; row < d->rows; row++) {
      const int8_t *x = codes + row * d->x_step;
      const int8_t *w0 = weights + c * d->channel_step + row * d->w_step;
      for (int32_t i = 0; i < whole; i++) ADD_TO_ONE(i)
      for (int32_t i = whole; i < length; i++) ADD_TO_ONE(i)
    }
    sums[c] = s0;
  }
}

/* part weights: clamp rescale rescale_wide to_signed */
typedef struct {
  const int8_t *weights;
  const int32_t *bias;
  const Factor *factors; /* Or else: */
  const WideFactor *wide_factors;
  int16_t input_zero_point;
  Codes output;
} Weights;

static inline int8_t finish(const Weights *w, int32_t channel, uint32_t sum) {
  const int32_t total = to_signed(sum + (uint32_t)w->bias[channel]);
  if (w->factors) return to_code(rescale(total, w->factors[channel]), w->output);
  return to_code(rescale_wide(total, w->wide_factors[channel]), w->output);
}

/* part dense: weights dots */
typedef struct {
  int32_t rows, inputs, outputs;
  Weights w; /* [output][input] */
} Dense;

static void dense(const Dense *op, const int8_t *x, int8_t *restrict y) {
  Dots d = {0, op->inputs, 1, 0, 0, op->inputs, op->w.input_zero_point};
  for (int32_t row = 0; row < op->rows; row++, x += op->inputs)
    for (int32_t c = 0; c < op->outputs; c += d.channels) {
      uint32_t sums[BLOCK] = {0};
      d.channels = op->outputs - c < BLOCK ? op->outputs - c : BLOCK;
      dots(&d, x, op->w.weights + c * op->inputs, sums);
      for (int32_t k = 0; k < d.channels; k++) *y++ = finish(&op->w, c + k, sums[k]);
    }
}

/* part table: */
typedef struct {
  int32_t count;
  const int8_t *entries;
} Table;

static void table(const Table *op, const int8_t *x, int8_t *y) {
  for (int32_t i = 0; i < op->count; i++) y[i] = op->entries[x[i] + 128];
}

/* part softmax: arithmetic */
typedef struct {
  int32_t rows, classes;
  const int32_t *exponentials; /* By distance from the largest code of a row. */
} Softmax;

static int64_t high_product(int64_t a, int64_t b) { return shift_down(a * b + 0x40000000, 31); }

static void softmax(const Softmax *op, const int8_t *x, int8_t *restrict y) {
  for (int32_t row = 0; row < op->rows; row++, x += op->classes) {
    int32_t largest = -128, bits = 0;
    int64_t total = 0, half, inverse;
    for (int32_t i = 0; i < op->classes; i++) largest = x[i] > largest ? x[i] : largest;
    for (int32_t i = 0; i < op->classes; i++)
      total += ((int64_t)op->exponentials[largest - x[i]] + 2048) >> 12;
    while (total >> bits) bits++;
    half = bits > 31 ? total >> (bits - 31) : total << (31 - bits);
    /* Newton's method for the reciprocal, from 48/17 - 32/17 * half with 29 bits of fraction. */
    inverse = 1515870810 + high_product(half, -1010580540);
    for (int32_t i = 0; i < 3; i++)
      inverse += 4 * high_product(inverse, 0x20000000 - high_product(half, inverse));
    inverse = inverse >= 0x40000000 ? 0x7FFFFFFF : 2 * inverse;
    for (int32_t i = 0; i < op->classes; i++) {
      const int64_t share = high_product(inverse, op->exponentials[largest - x[i]]);
      const int64_t steps = (share + ((int64_t)1 << (bits + 2))) >> (bits + 3);
      *y++ = (int8_t)(steps > 255 ? 127 : steps - 128);
    }
  }
}
