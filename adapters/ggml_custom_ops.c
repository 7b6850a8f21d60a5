
// The steps of Temper's ops that ggml has no op for. They follow ggml_session.c, and run on the
// CPU. ggml calls a custom op on every thread, whatever its `n_tasks`, so only thread 0 computes.

// Temper's q8_activation. ggml sees a block as ten i32.
struct activation_block {
  float scale;
  int16_t half_sums[2];
  int8_t codes[32];
};

static void quantize_blocks(struct ggml_tensor* result, int thread, int threads, void* unused) {
  (void)threads, (void)unused;
  if (thread > 0) return;
  const float* values = result->src[0]->data;
  struct activation_block* block = result->data;
  for (int64_t count = ggml_nelements(result->src[0]); count > 0;
       count -= 32, values += 32, ++block) {
    float largest = 0;
    bool is_finite = true;
    for (int i = 0; i < 32; ++i) {
      largest = fmaxf(largest, fabsf(values[i]));
      is_finite &= isfinite(values[i]) != 0;
    }
    *block = (struct activation_block){.scale = is_finite ? largest / 127 : NAN};
    for (int i = 0; i < 32 && block->scale > 0; ++i) {
      block->codes[i] = (int8_t)fmax(-127, fmin(127, rint((double)values[i] / block->scale)));
      block->half_sums[i / 16] += block->codes[i];
    }
  }
}

static void dequantize_blocks(struct ggml_tensor* result, int thread, int threads, void* unused) {
  (void)threads, (void)unused;
  if (thread > 0) return;
  const struct activation_block* blocks = result->src[0]->data;
  float* values = result->data;
  for (int64_t i = 0; i < ggml_nelements(result); ++i) {
    values[i] = blocks[i / 32].scale * blocks[i / 32].codes[i % 32];
  }
}

// `x` must be contiguous.
struct ggml_tensor* quantize_activations(struct ggml_context* context, struct ggml_tensor* x) {
  return ggml_custom_4d(context, GGML_TYPE_I32, x->ne[0] / 32 * 10, x->ne[1], x->ne[2], x->ne[3],
                        &x, 1, quantize_blocks, 1, NULL);
}

struct ggml_tensor* dequantize_activations(struct ggml_context* context, struct ggml_tensor* x) {
  return ggml_custom_4d(context, GGML_TYPE_F32, x->ne[0] / 10 * 32, x->ne[1], x->ne[2], x->ne[3],
                        &x, 1, dequantize_blocks, 1, NULL);
}

// As is_within(), for a result of quantize_activations().
bool is_activation_within(const struct ggml_tensor* tensor, size_t element, double lowest,
                          double highest) {
  struct activation_block block;
  ggml_backend_tensor_get(tensor, &block, element / 32 * sizeof(block), sizeof(block));
  return is_value_within(block.scale * block.codes[element % 32], element, lowest, highest);
}

static int compare_indices(const void* left, const void* right) {
  return *(const int32_t*)left - *(const int32_t*)right;
}

static void sort_tied_indices(struct ggml_tensor* result, const struct ggml_tensor* order,
                              const struct ggml_tensor* x, int thread, int threads, void* unused) {
  (void)threads, (void)unused;
  if (thread > 0) return;
  memmove(result->data, order->data, ggml_nbytes(order));
  const int64_t width = x->ne[0];
  for (int64_t row = 0; row < ggml_nrows(x); ++row) {
    const float* values = (const float*)x->data + row * width;
    int32_t* indices = (int32_t*)result->data + row * width;
    for (int64_t first = 0, end = 1; first < width; first = end++) {
      while (end < width && values[indices[end]] == values[indices[first]]) ++end;
      qsort(indices + first, end - first, sizeof(*indices), compare_indices);
    }
  }
}

// ggml_argsort leaves the order of equal values open. This puts the lower index first.
struct ggml_tensor* order_ties(struct ggml_context* context, struct ggml_tensor* order,
                               struct ggml_tensor* x) {
  return ggml_map_custom2(context, order, x, sort_tied_indices, 1, NULL);
}
