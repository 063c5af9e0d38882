/* The kernels that step through tensors of any rank. They follow those of kernels.c. */

/* part walk: */
/* One step along an axis moves by `a` bytes in one tensor, and by `b` in another. */
typedef struct {
  int32_t size, a, b;
} Axis;

/* `rows` runs along the `last` axis: one for each index of the `outer` axes. */
typedef struct {
  int32_t rows, rank;
  const Axis *outer;
  Axis last;
} Walk;

typedef struct {
  int32_t a, b;
} Offsets;

static inline Offsets row_at(const Walk *walk, int32_t row) {
  Offsets at = {0, 0};
  for (int32_t k = walk->rank - 1; k >= 0; k--) {
    const Axis axis = walk->outer[k];
    at.a += row % axis.size * axis.a;
    at.b += row % axis.size * axis.b;
    row /= axis.size;
  }
  return at;
}

/* part copy: walk */
typedef struct {
  int32_t start, target;
  Walk walk;
} Copy;

static void copy(const Copy *op, const int8_t *x, int8_t *restrict y) {
  const Axis last = op->walk.last;
  for (int32_t row = 0; row < op->walk.rows; row++) {
    const Offsets at = row_at(&op->walk, row);
    const int8_t *from = x + (op->start + at.a);
    int8_t *to = y + (op->target + at.b);
    for (int32_t i = 0; i < last.size; i++) to[i * last.b] = from[i * last.a];
  }
}

/* part fill: */
typedef struct {
  int32_t count;
  int8_t value;
} Fill;

static void fill(const Fill *op, int8_t *y) {
  for (int32_t i = 0; i < op->count; i++) y[i] = op->value;
}

/* part binary: walk clamp rescale */
typedef struct {
  Walk walk;
  int32_t a_zero_point, b_zero_point;
  Factor factor;
  Codes output;
} Binary;

/* The output may lie on an input of its own shape. */
#define FOR_EACH_PAIR(op, sum)                                                \
  for (int32_t row = 0; row < (op).walk.rows; row++) {                        \
    const Offsets at = row_at(&(op).walk, row);                               \
    for (int32_t i = 0; i < (op).walk.last.size; i++) {                       \
      const int32_t a = xa[at.a + i * (op).walk.last.a] - (op).a_zero_point;  \
      const int32_t b = xb[at.b + i * (op).walk.last.b] - (op).b_zero_point;  \
      *y++ = to_code(rescale(sum, (op).factor), (op).output);                 \
    }                                                                         \
  }

/* part mul: binary */
typedef struct {
  Binary binary;
} Mul;

static void mul(const Mul *op, const int8_t *xa, const int8_t *xb, int8_t *y) {
  FOR_EACH_PAIR(op->binary, a * b)
}

/* part add: binary */
typedef struct {
  Binary binary;
  int32_t a_gain, b_gain;
} Add;

static void add(const Add *op, const int8_t *xa, const int8_t *xb, int8_t *y) {
  FOR_EACH_PAIR(op->binary, a * op->a_gain + b * op->b_gain)
}

/* part rescaled_add: binary */
typedef struct {
  Binary binary;
  int32_t gain, b_sign;
  Factor a_factor, b_factor;
} RescaledAdd;

static void rescaled_add(const RescaledAdd *op, const int8_t *xa, const int8_t *xb, int8_t *y) {
  FOR_EACH_PAIR(op->binary, (int32_t)(rescale(a * op->gain, op->a_factor) +
                                      rescale(b * op->gain, op->b_factor) * op->b_sign))
}

/* part mean: walk clamp rescale to_signed */
typedef struct {
  Walk kept, summed;
  int32_t input_zero_point;
  Factor factor;
  Codes output;
} Mean;

static void mean(const Mean *op, const int8_t *x, int8_t *restrict y) {
  for (int32_t row = 0; row < op->kept.rows; row++)
    for (int32_t i = 0; i < op->kept.last.size; i++) {
      const int8_t *corner = x + (row_at(&op->kept, row).a + i * op->kept.last.a);
      uint32_t sum = 0;
      for (int32_t line = 0; line < op->summed.rows; line++) {
        const int8_t *terms = corner + row_at(&op->summed, line).a;
        for (int32_t j = 0; j < op->summed.last.size; j++)
          sum += (uint32_t)(terms[j * op->summed.last.a] - op->input_zero_point);
      }
      *y++ = to_code(rescale(to_signed(sum), op->factor), op->output);
    }
}
