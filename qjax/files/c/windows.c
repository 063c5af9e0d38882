/* The kernels that move a window over an image. They follow those of products.c. */

/* part window: */
typedef struct {
  int32_t inputs, outputs, taps, stride, padding, dilation;
} Sweep;

typedef struct {
  int32_t images, channels;
  Sweep down, across;
} Window;

/* The taps that lie inside the image: how many, the first, and the first one's place there. */
typedef struct {
  int32_t count, tap, place;
} Span;

static inline Span span_at(const Sweep *s, int32_t output) {
  Span span = {0, 0, 0};
  int32_t place = output * s->stride - s->padding, tap = 0;
  for (; tap < s->taps && place < 0; tap++) place += s->dilation;
  span.tap = tap;
  span.place = place;
  for (; tap < s->taps && place < s->inputs; tap++) place += s->dilation;
  span.count = tap - span.tap;
  if (span.count == 0) span.tap = span.place = 0;
  return span;
}

/* The part of one window that lies inside the image. Its corner and steps count codes. */
typedef struct {
  int32_t corner, rows, columns, first_tap, row_step, column_step;
} Patch;

static inline int32_t count_patches(const Window *w) {
  return w->images * w->down.outputs * w->across.outputs;
}

static inline Patch patch_at(const Window *w, int32_t index) {
  const int32_t line = index / w->across.outputs, image = line / w->down.outputs;
  const Span down = span_at(&w->down, line % w->down.outputs);
  const Span across = span_at(&w->across, index % w->across.outputs);
  const int32_t pixel = (image * w->down.inputs + down.place) * w->across.inputs + across.place;
  Patch patch;
  patch.corner = pixel * w->channels;
  patch.rows = down.count;
  patch.columns = across.count;
  patch.first_tap = down.tap * w->across.taps + across.tap;
  patch.row_step = down.count > 1 ? w->down.dilation * w->across.inputs * w->channels : 0;
  patch.column_step = across.count > 1 ? w->across.dilation * w->channels : 0;
  return patch;
}

/* part conv$: window weights$ add_dots$ */
typedef struct {
  Window window;
  int32_t groups, outputs;
  Weights$ w; /* [output][row][column][input] */
} Conv$;

static void conv$(const Conv$ *op, const Code$ *x, Code$ *restrict y) {
  const Window *window = &op->window;
  const int32_t depth = window->channels / op->groups, outputs = op->outputs / op->groups;
  const int32_t row_size = window->across.taps * depth, size = window->down.taps * row_size;
  for (int32_t index = 0; index < count_patches(window); index++) {
    const Patch p = patch_at(window, index);
    /* Taps that touch in memory make one long product. */
    const int32_t pieces = p.column_step == depth ? 1 : p.columns;
    const int32_t length = p.column_step == depth ? p.columns * depth : depth;
    Dots d = {0, size, p.rows, p.row_step, row_size, length, op->w.input_zero_point};
    for (int32_t group = 0, c = 0; group < op->groups; group++)
      for (const int32_t end = c + outputs; c < end; c += d.channels) {
        const int8_t *w = op->w.weights + c * size + p.first_tap * depth;
        Sum$ sums[BLOCK] = {0};
        d.channels = end - c < BLOCK ? end - c : BLOCK;
        for (int32_t j = 0; j < pieces; j++)
          add_dots$(&d, x + p.corner + group * depth + j * p.column_step, w + j * depth, sums);
        for (int32_t k = 0; k < d.channels; k++) *y++ = finish$(&op->w, c + k, sums[k]);
      }
  }
}

/* part depthwise$: window weights$ lanes */
typedef struct {
  Window window;
  Weights$ w; /* [row][column][channel] */
} Depthwise$;

static void depthwise$(const Depthwise$ *op, const Code$ *x, Code$ *restrict y) {
  const int32_t channels = op->window.channels, row_size = op->window.across.taps * channels;
  const int16_t zero_point = op->w.input_zero_point;
  for (int32_t index = 0; index < count_patches(&op->window); index++) {
    const Patch p = patch_at(&op->window, index);
    for (int32_t c = 0, lanes; c < channels; c += lanes) {
      Sum$ sums[LANES] = {0};
      lanes = channels - c < LANES ? channels - c : LANES;
      for (int32_t i = 0; i < p.rows; i++)
        for (int32_t j = 0; j < p.columns; j++) {
          const Code$ *codes = x + p.corner + i * p.row_step + j * p.column_step + c;
          const int8_t *w = op->w.weights + i * row_size + (p.first_tap + j) * channels + c;
          FOR_LANES(k, sums[k] += (Sum$)((int32_t)(int16_t)(codes[k] - zero_point) * w[k]))
        }
      for (int32_t k = 0; k < lanes; k++) *y++ = finish$(&op->w, c + k, sums[k]);
    }
  }
}

/* part patch_sum$: window code$ sum$ */
static inline Sum$ patch_sum$(const Patch *p, const Code$ *x, int32_t zero_point) {
  Sum$ sum = 0;
  for (int32_t i = 0; i < p->rows; i++)
    for (int32_t j = 0; j < p->columns; j++)
      sum += (Sum$)(x[p->corner + i * p->row_step + j * p->column_step] - zero_point);
  return sum;
}

/* part scaled_sum$: patch_sum$ weights$ */
typedef struct {
  Window window;
  Weights$ w; /* [channel] */
} ScaledSum$;

static void scaled_sum$(const ScaledSum$ *op, const Code$ *x, Code$ *restrict y) {
  for (int32_t index = 0; index < count_patches(&op->window); index++) {
    const Patch p = patch_at(&op->window, index);
    for (int32_t c = 0; c < op->window.channels; c++) {
      const Sum$ sum = patch_sum$(&p, x + c, op->w.input_zero_point);
      *y++ = finish$(&op->w, c, (Sum$)((int64_t)sum * op->w.weights[c]));
    }
  }
}

/* part average_pool: patch_sum8 to_code8 to_signed */
typedef struct {
  Window window;
  Codes output;
} AveragePool;

static void average_pool(const AveragePool *op, const int8_t *x, int8_t *restrict y) {
  for (int32_t index = 0; index < count_patches(&op->window); index++) {
    const Patch p = patch_at(&op->window, index);
    const int32_t count = p.rows * p.columns;
    for (int32_t c = 0; c < op->window.channels; c++) {
      const int32_t sum = to_signed(patch_sum8(&p, x + c, 0));
      *y++ = to_code8((sum < 0 ? sum - count / 2 : sum + count / 2) / count, op->output);
    }
  }
}

/* part max_pool$: window code$ */
typedef struct {
  Window window;
} MaxPool$;

static void max_pool$(const MaxPool$ *op, const Code$ *x, Code$ *restrict y) {
  const int32_t channels = op->window.channels;
  for (int32_t index = 0; index < count_patches(&op->window); index++, y += channels) {
    const Patch p = patch_at(&op->window, index);
    for (int32_t c = 0; c < channels; c++) y[c] = INT$_MIN;
    for (int32_t i = 0; i < p.rows; i++)
      for (int32_t j = 0; j < p.columns; j++) {
        const Code$ *pixel = x + p.corner + i * p.row_step + j * p.column_step;
        for (int32_t c = 0; c < channels; c++) y[c] = pixel[c] > y[c] ? pixel[c] : y[c];
      }
  }
}

/* part row_sum$: weights$ */
typedef struct {
  int32_t rows, taps, channels;
  Weights$ w; /* [channel] */
} RowSum$;

static void row_sum$(const RowSum$ *op, const Code$ *x, Code$ *restrict y) {
  for (int32_t row = 0; row < op->rows; row++, x += op->taps * op->channels)
    for (int32_t c = 0; c < op->channels; c++) {
      Sum$ sum = 0;
      for (int32_t i = 0; i < op->taps; i++)
        sum += (Sum$)(x[i * op->channels + c] - op->w.input_zero_point);
      *y++ = finish$(&op->w, c, (Sum$)((int64_t)sum * op->w.weights[c]));
    }
}

/* part row_max$: code$ */
typedef struct {
  int32_t rows, taps;
} RowMax$;

static void row_max$(const RowMax$ *op, const Code$ *x, Code$ *restrict y) {
  for (int32_t row = 0; row < op->rows; row++, x += op->taps) {
    int32_t largest = x[0];
    for (int32_t i = 1; i < op->taps; i++) largest = x[i] > largest ? x[i] : largest;
    y[row] = (Code$)largest;
  }
}
