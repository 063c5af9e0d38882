/* The kernels that step through tensors of any rank. They follow those of kernels.c. */

/* part walk: */
/* One step along an axis moves by `a` codes in one tensor, and by `b` in another. */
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

/* part copy$: walk code$ */
typedef struct {
  int32_t start, target;
  Walk walk;
} Copy$;

static void copy$(const Copy$ *op, const Code$ *x, Code$ *restrict y) {
  const Axis last = op->walk.last;
  for (int32_t row = 0; row < op->walk.rows; row++) {
    const Offsets at = row_at(&op->walk, row);
    const Code$ *from = x + (op->start + at.a);
    Code$ *to = y + (op->target + at.b);
    for (int32_t i = 0; i < last.size; i++) to[i * last.b] = from[i * last.a];
  }
}

/* part fill$: code$ */
typedef struct {
  int32_t count;
  int$_t value;
} Fill$;

static void fill$(const Fill$ *op, Code$ *y) {
  for (int32_t i = 0; i < op->count; i++) y[i] = op->value;
}

/* part binary: walk clamp rescale */
typedef struct {
  Walk walk;
  int32_t a_zero_point, b_zero_point;
  Factor factor;
  Codes output;
} Binary;

/* The output may lie on an input of its own shape. It cannot lie on `op`, a copy. */
#define FOR_EACH_PAIR(to_code, sum)                                                    \
  for (int32_t row = 0; row < op.binary.walk.rows; row++) {                            \
    const Offsets at = row_at(&op.binary.walk, row);                                   \
    const Axis last = op.binary.walk.last;                                             \
    for (int32_t i = 0; i < last.size; i++) {                                          \
      const int32_t a = xa[at.a + i * last.a] - op.binary.a_zero_point;                \
      const int32_t b = xb[at.b + i * last.b] - op.binary.b_zero_point;                \
      *y++ = to_code(rescale(sum, op.binary.factor), op.binary.output);                \
    }                                                                                  \
  }

/* part mul$: binary to_code$ */
typedef struct {
  Binary binary;
} Mul$;

static void mul$(const Mul$ *mul, const Code$ *xa, const Code$ *xb, Code$ *y) {
  const Mul$ op = *mul;
  FOR_EACH_PAIR(to_code$, a * b)
}

/* part add$: binary to_code$ */
typedef struct {
  Binary binary;
  int32_t a_gain, b_gain;
} Add$;

static void add$(const Add$ *add, const Code$ *xa, const Code$ *xb, Code$ *y) {
  const Add$ op = *add;
  FOR_EACH_PAIR(to_code$, a * op.a_gain + b * op.b_gain)
}

/* part rescaled_add$: binary to_code$ */
typedef struct {
  Binary binary;
  int32_t gain, b_sign;
  Factor a_factor, b_factor;
} RescaledAdd$;

static void rescaled_add$(const RescaledAdd$ *add, const Code$ *xa, const Code$ *xb, Code$ *y) {
  const RescaledAdd$ op = *add;
  FOR_EACH_PAIR(to_code$, (int32_t)(rescale(a * op.gain, op.a_factor) +
                                    rescale(b * op.gain, op.b_factor) * op.b_sign))
}

/* part mean: walk to_code8 rescale to_signed */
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
      *y++ = to_code8(rescale(to_signed(sum), op->factor), op->output);
    }
}
