/* The kernels that sum products. They follow those of kernels.c. */

/* part sum8: rescale to_signed */
typedef uint32_t Sum8;

static inline int64_t to_steps8(Sum8 sum, Factor factor) { return rescale(to_signed(sum), factor); }

/* part sum16: rescale */
typedef int64_t Sum16;

/* The multiplier has 15 bits, and ties go up. */
static inline int64_t to_steps16(Sum16 sum, Factor factor) {
  return shift_down(sum * factor.multiplier + ((int64_t)1 << (factor.shift - 1)), factor.shift);
}

/* part weights8: sum8 to_code8 rescale_float64 */
typedef struct {
  const int8_t *weights;
  const int32_t *bias;
  const Factor *factors; /* Or else: */
  const Float64Factor *float64_factors;
  int16_t input_zero_point;
  Codes output;
} Weights8;

static inline Code8 finish8(const Weights8 *w, int32_t channel, Sum8 sum) {
  sum += (Sum8)w->bias[channel];
  if (w->factors) return to_code8(to_steps8(sum, w->factors[channel]), w->output);
  return to_code8(rescale_float64(to_signed(sum), w->float64_factors[channel]), w->output);
}

/* part weights16: sum16 to_code16 */
typedef struct {
  const int8_t *weights;
  const int32_t *bias;
  const Factor *factors;
  int16_t input_zero_point;
  Codes output;
} Weights16;

static inline Code16 finish16(const Weights16 *w, int32_t channel, Sum16 sum) {
  return to_code16(to_steps16(sum + w->bias[channel], w->factors[channel]), w->output);
}

/* part block: */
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

/* part dots$: block code$ */
/* Adds the products of some rows of codes to the sum of each channel. At -O2, GCC vectorizes only
 * a loop that is known to leave no remainder, and forgets that knowledge if it inlines this. */
#if defined(__GNUC__)
__attribute__((noinline))
#endif
static void dots$(const Dots *d, const Code$ *codes, const int8_t *weights, uint32_t *sums) {
  const int32_t length = d->length, whole = length & ~(int32_t)15;
  const int16_t zero_point = sizeof(Code$) == 1 ? d->zero_point : 0;
  if (d->channels == BLOCK) {
    uint32_t s0 = sums[0], s1 = sums[1], s2 = sums[2], s3 = sums[3];
    for (int32_t row = 0; row < d->rows; row++) {
      const Code$ *x = codes + row * d->x_step;
      const int8_t *w0 = weights + row * d->w_step, *w1 = w0 + d->channel_step;
      const int8_t *w2 = w1 + d->channel_step, *w3 = w2 + d->channel_step;
      for (int32_t i = 0; i < whole; i++) ADD_TO_FOUR(i)
      for (int32_t i = whole; i < length; i++) ADD_TO_FOUR(i)
    }
    sums[0] = s0, sums[1] = s1, sums[2] = s2, sums[3] = s3;
    return;
  }
  for (int32_t c = 0; c < d->channels; c++) {
    uint32_t s0 = sums[c];
    for (int32_t row = 0; row < d->rows; row++) {
      const Code$ *x = codes + row * d->x_step;
      const int8_t *w0 = weights + c * d->channel_step + row * d->w_step;
      for (int32_t i = 0; i < whole; i++) ADD_TO_ONE(i)
      for (int32_t i = whole; i < length; i++) ADD_TO_ONE(i)
    }
    sums[c] = s0;
  }
}

/* part add_dots8: dots8 */
#define add_dots8 dots8

/* part add_dots16: dots16 sum16 to_signed */
#define PIECE 496 /* So many products of int16 and int8 fit int32. */

static inline void add_dots16(const Dots *d, const Code16 *x, const int8_t *w, Sum16 *sums) {
  Dots piece = *d;
  piece.rows = 1;
  for (int32_t row = 0; row < d->rows; row++)
    for (int32_t i = 0; i < d->length; i += piece.length) {
      uint32_t parts[BLOCK] = {0};
      piece.length = d->length - i < PIECE ? d->length - i : PIECE;
      dots16(&piece, x + row * d->x_step + i, w + row * d->w_step + i, parts);
      for (int32_t k = 0; k < BLOCK; k++) sums[k] += to_signed(parts[k]);
    }
}

/* part dense$: weights$ add_dots$ */
typedef struct {
  int32_t rows, inputs, outputs;
  Weights$ w; /* [output][input] */
} Dense$;

static void dense$(const Dense$ *op, const Code$ *x, Code$ *restrict y) {
  Dots d = {0, op->inputs, 1, 0, 0, op->inputs, op->w.input_zero_point};
  for (int32_t row = 0; row < op->rows; row++, x += op->inputs)
    for (int32_t c = 0; c < op->outputs; c += d.channels) {
      Sum$ sums[BLOCK] = {0};
      d.channels = op->outputs - c < BLOCK ? op->outputs - c : BLOCK;
      add_dots$(&d, x, op->w.weights + c * op->inputs, sums);
      for (int32_t k = 0; k < d.channels; k++) *y++ = finish$(&op->w, c + k, sums[k]);
    }
}

/* part lanes: */
#define LANES 16 /* Outputs that are summed side by side. A loop of fixed length is vectorized. */
#define FOR_LANES(k, step)                            \
  if (lanes == LANES)                                 \
    for (int32_t k = 0; k < LANES; k++) step;         \
  else                                                \
    for (int32_t k = 0; k < lanes; k++) step;

/* part matmul$: sum$ to_code$ lanes */
typedef struct {
  int32_t count, rows, terms, columns;
  int16_t a_zero_point, b_zero_point;
  Factor factor;
  Codes output;
} Matmul$;

static void matmul$(const Matmul$ *op, const Code$ *a, const Code$ *b, Code$ *restrict y) {
  const int16_t zero_point = sizeof(Code$) == 1 ? op->b_zero_point : 0;
  for (int32_t matrix = 0; matrix < op->count; matrix++, b += op->terms * op->columns)
    for (int32_t row = 0; row < op->rows; row++, a += op->terms)
      for (int32_t c = 0, lanes; c < op->columns; c += lanes) {
        Sum$ sums[LANES] = {0};
        lanes = op->columns - c < LANES ? op->columns - c : LANES;
        for (int32_t i = 0; i < op->terms; i++) {
          const int16_t code = (int16_t)(a[i] - op->a_zero_point);
          const Code$ *line = b + i * op->columns + c;
          FOR_LANES(k, sums[k] += (Sum$)((int32_t)(int16_t)(line[k] - zero_point) * code))
        }
        for (int32_t k = 0; k < lanes; k++)
          *y++ = to_code$(to_steps$(sums[k], op->factor), op->output);
      }
}
