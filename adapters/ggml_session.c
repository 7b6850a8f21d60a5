// Runs graphs through ggml's own scheduler and allocator, on the backends that it has.

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { kMaxBackends = 16, kMaxWeightBuffers = 64 };

struct session {
  ggml_backend_t backends[kMaxBackends];  // GPUs, accelerators such as BLAS, and last the CPU.
  int backend_count;
  int gpu_count;
  ggml_backend_sched_t scheduler;
  struct ggml_context* context;
  struct ggml_cgraph* graph;
  ggml_backend_buffer_t weight_buffers[kMaxWeightBuffers];
  int weight_buffer_count;
};

// Each release has only some of these functions.
__attribute__((weak)) bool ggml_prec_set_acc(struct ggml_tensor*, enum ggml_prec);
__attribute__((weak)) void ggml_mul_mat_set_prec(struct ggml_tensor*, enum ggml_prec);
__attribute__((weak)) void ggml_flash_attn_ext_set_prec(struct ggml_tensor*, enum ggml_prec);
__attribute__((weak)) void ggml_flash_attn_ext_set_sinks(struct ggml_tensor*, struct ggml_tensor*);

// Asks a matmul or flash attention for f32 accumulators.
void require_f32_sums(struct ggml_tensor* node) {
  if (ggml_prec_set_acc) {
    ggml_prec_set_acc(node, GGML_PREC_F32);
  } else if (node->op == GGML_OP_FLASH_ATTN_EXT) {
    ggml_flash_attn_ext_set_prec(node, GGML_PREC_F32);
  } else if (node->op == GGML_OP_MUL_MAT) {
    ggml_mul_mat_set_prec(node, GGML_PREC_F32);
  } else {
    node->op_params[0] = GGML_PREC_F32;  // These releases have no setter for MUL_MAT_ID.
  }
}

void set_attention_sinks(struct ggml_tensor* node, struct ggml_tensor* sinks) {
  if (ggml_flash_attn_ext_set_sinks) {
    ggml_flash_attn_ext_set_sinks(node, sinks);
  } else {
    node->src[4] = sinks;
  }
}

// Loads the backends of a build that has them as plug-ins in `directory`.
void load_backends(const char* directory) {
  if (ggml_backend_reg_count() == 0) ggml_backend_load_all_from_path(directory);
}

// Returns 0 for a discrete GPU, 1 for an integrated GPU, 2 for an accelerator and 3 for the CPU.
int get_device_rank(ggml_backend_dev_t device) {
  switch (ggml_backend_dev_type(device)) {
    case GGML_BACKEND_DEVICE_TYPE_GPU: return 0;
    case GGML_BACKEND_DEVICE_TYPE_ACCEL: return 2;
    case GGML_BACKEND_DEVICE_TYPE_CPU: return 3;
    default: return 1;
  }
}

static bool is_listed(const char* name, const char* list) {
  for (size_t length = 0; *list; list += length + (list[length] == ',')) {
    length = strcspn(list, ",");
    if (length == strlen(name) && strncasecmp(list, name, length) == 0) return true;
  }
  return false;
}

// `names` is a comma-separated list of devices and backends, or empty for all. The scheduler always
// needs the CPU.
static bool is_selected(ggml_backend_dev_t device, const char* names) {
  return !*names || get_device_rank(device) == 3 ||
         is_listed(ggml_backend_dev_name(device), names) ||
         is_listed(ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)), names);
}

// Returns device number `index` of those that `names` selects, in order of rank, or NULL.
ggml_backend_dev_t get_selected_device(const char* names, int index) {
  for (int rank = 0; rank < 4; ++rank) {
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
      ggml_backend_dev_t device = ggml_backend_dev_get(i);
      if (get_device_rank(device) == rank && is_selected(device, names) && index-- == 0)
        return device;
    }
  }
  return NULL;
}

static void* get_extension(ggml_backend_dev_t device, const char* name) {
  return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name);
}

struct session* open_session(size_t graph_size, int max_gpu_count, int threads, const char* names) {
  struct session* s = calloc(1, sizeof(*s));
  ggml_backend_dev_t device;
  for (int i = 0; s->backend_count < kMaxBackends && (device = get_selected_device(names, i));
       ++i) {
    const bool is_gpu = get_device_rank(device) < 2;
    if (is_gpu && s->gpu_count == max_gpu_count) continue;
    s->gpu_count += is_gpu;
    ggml_backend_t backend = s->backends[s->backend_count++] = ggml_backend_dev_init(device, NULL);
    ggml_backend_set_n_threads_t set_threads = get_extension(device, "ggml_backend_set_n_threads");
    if (set_threads) set_threads(backend, threads);
  }
  s->scheduler =
      ggml_backend_sched_new(s->backends, NULL, s->backend_count, graph_size, false, true);
  return s;
}

static void free_graph(struct session* s) {
  while (s->weight_buffer_count > 0)
    ggml_backend_buffer_free(s->weight_buffers[--s->weight_buffer_count]);
  ggml_free(s->context);
}

void close_session(struct session* s) {
  ggml_backend_sched_free(s->scheduler);
  free_graph(s);
  for (int i = 0; i < s->backend_count; ++i) ggml_backend_free(s->backends[i]);
  free(s);
}

void begin_graph(struct session* s, size_t tensor_count) {
  ggml_backend_sched_reset(s->scheduler);
  free_graph(s);
  const size_t bytes =
      tensor_count * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensor_count, false);
  s->context = ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
  s->graph = ggml_new_graph_custom(s->context, tensor_count, false);
}

// Without GPUs, moves the matrix of `product` to the first of the CPU's repacking buffer types that
// supports it, as llama.cpp does with a model's weights.
void repack_weights(struct session* s, struct ggml_tensor* product) {
  struct ggml_tensor* weights = product->src[0];
  ggml_backend_dev_t cpu = ggml_backend_get_device(s->backends[s->backend_count - 1]);
  ggml_backend_dev_get_extra_bufts_t get_types =
      get_extension(cpu, "ggml_backend_dev_get_extra_bufts");
  if (s->gpu_count > 0 || !get_types || s->weight_buffer_count == kMaxWeightBuffers) return;
  for (ggml_backend_buffer_type_t* type = get_types(cpu); type && *type; ++type) {
    weights->buffer = ggml_backend_buft_alloc_buffer(*type, 0);
    const bool is_supported = ggml_backend_dev_supports_op(cpu, product);
    ggml_backend_buffer_free(weights->buffer);
    weights->buffer = NULL;
    if (!is_supported) continue;
    ggml_backend_buffer_t buffer = s->weight_buffers[s->weight_buffer_count++] =
        ggml_backend_buft_alloc_buffer(*type, ggml_backend_buft_get_alloc_size(*type, weights));
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    weights->flags &= ~GGML_TENSOR_FLAG_INPUT;
    ggml_backend_tensor_alloc(buffer, weights, ggml_backend_buffer_get_base(buffer));
    return;
  }
}

// Returns the name of an op of the graph that no backend supports, or NULL.
const char* find_unsupported_op(struct session* s) {
  for (int node = 0; node < ggml_graph_n_nodes(s->graph); ++node) {
    struct ggml_tensor* tensor = ggml_graph_node(s->graph, node);
    int i = s->backend_count - 1;
    while (i >= 0 && !ggml_backend_supports_op(s->backends[i], tensor)) --i;
    if (i < 0) return ggml_op_desc(tensor);
  }
  return NULL;
}

// Pins `tensor` to GPU `gpu` modulo the GPU count, if that supports its op. -1 is the CPU.
void pin(struct session* s, struct ggml_tensor* tensor, int gpu) {
  if (s->gpu_count == 0) return;
  ggml_backend_t backend = s->backends[gpu < 0 ? s->backend_count - 1 : gpu % s->gpu_count];
  if (ggml_backend_supports_op(backend, tensor)) {
    ggml_backend_sched_set_tensor_backend(s->scheduler, tensor, backend);
  }
}

// A leaf that no op reads may have no memory.
void write_tensor(struct ggml_tensor* tensor, const void* bytes) {
  if (tensor->buffer) ggml_backend_tensor_set(tensor, bytes, 0, ggml_nbytes(tensor));
}

// Fills `tensor` from `digits`, which has two hexadecimal digits per byte.
void set_bytes(struct ggml_tensor* tensor, const char* digits) {
  const size_t size = ggml_nbytes(tensor);
  unsigned char* bytes = malloc(size);
  for (size_t i = 0; i < size; ++i) {
    const char pair[] = {digits[2 * i], digits[2 * i + 1], 0};
    bytes[i] = (unsigned char)strtol(pair, NULL, 16);
  }
  write_tensor(tensor, bytes);
  free(bytes);
}

// Fills `tensor` from `offset` in the file inputs.bin.
void load_bytes(struct ggml_tensor* tensor, long offset) {
  FILE* file = fopen("inputs.bin", "rb");
  void* bytes = malloc(ggml_nbytes(tensor));
  if (!file || fseek(file, offset, SEEK_SET) != 0 ||
      fread(bytes, ggml_nbytes(tensor), 1, file) != 1) {
    fputs("cannot read inputs.bin; run this in the directory that contains it\n", stderr);
    exit(2);
  }
  write_tensor(tensor, bytes);
  free(bytes);
  fclose(file);
}

// Returns whether `got`, the value of `element`, is in [`lowest`, `highest`]. NaN limits require a
// NaN, and equal limits also require the same sign.
static bool is_value_within(double got, size_t element, double lowest, double highest) {
  printf("element %zu is %.9g, and should be from %.9g to %.9g\n", element, got, lowest, highest);
  if (isnan(lowest)) return isnan(got);
  return lowest <= got && got <= highest && (lowest < highest || !signbit(got) == !signbit(lowest));
}

bool is_within(const struct ggml_tensor* tensor, size_t element, double lowest, double highest) {
  union {
    float f32;
    int32_t i32;
    char q8_0[34];
  } stored;
  const size_t size = ggml_type_size(tensor->type);
  const size_t block_size = ggml_blck_size(tensor->type);
  ggml_backend_tensor_get(tensor, &stored, element / block_size * size, size);
  float reals[32] = {stored.f32};
  if (size != 4) ggml_get_type_traits(tensor->type)->to_float(&stored, reals, block_size);
  const double got =
      tensor->type == GGML_TYPE_I32 ? (double)stored.i32 : reals[element % block_size];
  return is_value_within(got, element, lowest, highest);
}
