/* The kernels of exported models. A model's file gets the parts that it calls, and those that they
 * name after the colon. A part with a $ in its name serves several widths of code: the $ becomes
 * 8, 16 or 32. Images are NHWC. 32-bit sums are unsigned, so that no input can overflow them. */

/* part code8: */
typedef int8_t Code8;

/* part loose: */
/* Wide codes lie in an arena of bytes, at any alignment. */
#if defined(__GNUC__)
#define LOOSE __attribute__((may_alias, aligned(1)))
#else
#define LOOSE
#endif

/* part code16: loose */
typedef int16_t LOOSE Code16;

/* part code32: loose */
typedef int32_t LOOSE Code32;

/* part arithmetic: */
/* C leaves >> of a negative number to the compiler. Compilers turn this into one shift. */
static inline int64_t shift_down(int64_t value, int32_t bits) {
  return value < 0 ? ~(~value >> bits) : value >> bits;
}

/* part clamp: */
typedef struct {
  int32_t zero_point, low, high;
} Codes;

/* part to_code$: code$ clamp */
static inline Code$ to_code$(int64_t steps, Codes codes) {
  const int64_t code = steps + codes.zero_point;
  return (Code$)(code < codes.low ? codes.low : code > codes.high ? codes.high : code);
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

/* part rescale_float64: */
typedef struct {
  uint32_t high, low; /* The words of a 53-bit multiplier. */
  int32_t shift;      /* Beyond 32. */
} Float64Factor;

/* The product is rounded to 53 bits, as IEEE 754 binary64 does, and then away from zero. The first
 * rounding only matters where it lifts the product onto a tie, as adding half its last bit does. */
static int64_t rescale_float64(int32_t sum, Float64Factor factor) {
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

/* part convert: rescale clamp */
typedef struct {
  int32_t count, input_zero_point;
  Factor factor;
  Codes output;
} Conversion;

/* The output may lie on an input of its own width. */
#define CONVERT(to_code)                   \
  const Conversion c = op->conversion;     \
  for (int32_t i = 0; i < c.count; i++)    \
    y[i] = to_code(rescale(x[i] - c.input_zero_point, c.factor), c.output);

/* part widen: code8 to_code16 convert */
typedef struct {
  Conversion conversion;
} Widen;

static void widen(const Widen *op, const Code8 *x, Code16 *restrict y) { CONVERT(to_code16) }

/* part wide_to$: code16 to_code$ convert */
typedef struct {
  Conversion conversion;
} WideTo$;

static void wide_to$(const WideTo$ *op, const Code16 *x, Code$ *y) { CONVERT(to_code$) }

/* part lookup: code32 */
typedef struct {
  int32_t count, rows, width;
  const int8_t *codes;
} Lookup;

/* An index that has no row gets the nearest one. */
static void lookup(const Lookup *op, const Code32 *x, int8_t *restrict y) {
  for (int32_t i = 0; i < op->count; i++) {
    const int32_t row = x[i] < 0 ? 0 : x[i] < op->rows ? x[i] : op->rows - 1;
    for (int32_t j = 0; j < op->width; j++) *y++ = op->codes[row * op->width + j];
  }
}

/* part table16: code16 */
typedef struct {
  int32_t count;
  const int16_t *entries;
} Table16;

static void table16(const Table16 *op, const Code16 *x, Code16 *y) {
  const Table16 t = *op;
  for (int32_t i = 0; i < t.count; i++) {
    const int32_t position = (int32_t)x[i] + 32768, past = position & 127;
    const int16_t *ends = t.entries + (position >> 7);
    const int32_t raised = ends[0] * (128 - past) + ends[1] * past + 0x400040;
    y[i] = (Code16)((raised >> 7) - 32768);
  }
}

/* part table8: */
typedef struct {
  int32_t count;
  const int8_t *entries;
} Table8;

static void table8(const Table8 *op, const int8_t *x, int8_t *y) {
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
