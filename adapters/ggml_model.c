
// Runs a model in llama.cpp, and reads the tensors of its graph. It follows ggml_session.c.

#include <gguf.h>
#include <llama.h>

enum { kMaxSources = 16 };
_Static_assert(GGML_MAX_SRC <= kMaxSources, "this ggml has more sources than tensor_info");

// The members of `struct ggml_tensor`, in a layout that does not depend on the release.
struct tensor_info {
  const char* name;
  const char* op;
  const char* type;
  int64_t extents[4];
  size_t byte_count;  // Without gaps.
  int32_t parameters[16];
  struct ggml_tensor* sources[kMaxSources];
};

void describe_tensor(const struct ggml_tensor* tensor, struct tensor_info* info) {
  *info = (struct tensor_info){
      .name = tensor->name,
      .op = ggml_op_desc(tensor),
      .type = ggml_type_name(tensor->type),
      .byte_count = ggml_row_size(tensor->type, tensor->ne[0]) * ggml_nrows(tensor)};
  memcpy(info->extents, tensor->ne, sizeof(info->extents));
  memcpy(info->parameters, tensor->op_params, sizeof(info->parameters));
  memcpy(info->sources, tensor->src, sizeof(tensor->src));
}

// Returns the device that computes `node`. llama.cpp does not expose its scheduler, so this follows
// its rule: an accelerator takes the nodes in host memory that it supports.
ggml_backend_dev_t find_node_device(const struct ggml_tensor* node, const char* names) {
  ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(node->buffer);
  if (!ggml_backend_buft_is_host(type)) return ggml_backend_buft_get_device(type);
  ggml_backend_dev_t device;
  for (int i = 0; get_device_rank(device = get_selected_device(names, i)) < 3; ++i) {
    if (get_device_rank(device) == 2 && ggml_backend_dev_supports_op(device, node) &&
        ggml_backend_dev_supports_buft(device,
                                       ggml_backend_buffer_get_type(node->src[0]->buffer))) {
      break;
    }
  }
  return device;
}

// Copies the values of `tensor` to `output`, in row-major order.
void read_tensor(const struct ggml_tensor* tensor, char* output) {
  if (ggml_is_contiguous(tensor)) {
    ggml_backend_tensor_get(tensor, output, 0, ggml_row_size(tensor->type, ggml_nelements(tensor)));
    return;
  }
  char* span = malloc(ggml_nbytes(tensor));
  ggml_backend_tensor_get(tensor, span, 0, ggml_nbytes(tensor));
  const size_t size = ggml_type_size(tensor->type);
  const int64_t* extents = tensor->ne;
  for (int64_t row = 0; row < ggml_nrows(tensor); ++row) {
    const char* start = span + row % extents[1] * tensor->nb[1] +
                        row / extents[1] % extents[2] * tensor->nb[2] +
                        row / extents[1] / extents[2] * tensor->nb[3];
    for (int64_t block = 0; block < extents[0] / ggml_blck_size(tensor->type);
         ++block, output += size) {
      memcpy(output, start + block * tensor->nb[0], size);
    }
  }
  free(span);
}

typedef void (*tensor_visitor)(const char* name, size_t offset, size_t byte_count);

// Calls `visit` for each tensor of the GGUF file at `path`.
void visit_file_tensors(const char* path, tensor_visitor visit) {
  struct gguf_context* file =
      gguf_init_from_file(path, (struct gguf_init_params){.no_alloc = true});
  for (int64_t i = 0; file && i < gguf_get_n_tensors(file); ++i) {
    visit(gguf_get_tensor_name(file, i),
          gguf_get_data_offset(file) + gguf_get_tensor_offset(file, i),
          gguf_get_tensor_size(file, i));
  }
  gguf_free(file);
}

static void log_errors(enum ggml_log_level level, const char* text, void* unused) {
  (void)unused;
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

// A negative `gpu_layers` offloads all layers. Returns NULL on failure.
struct llama_model* load_model(const char* path, const char* names, int gpu_layers) {
  static ggml_backend_dev_t gpus[kMaxBackends + 1];
  llama_log_set(log_errors, NULL);
  llama_backend_init();
  // A context uses every registered accelerator.
  for (size_t i = ggml_backend_dev_count(); i-- > 0;) {
    ggml_backend_dev_t device = ggml_backend_dev_get(i);
    if (get_device_rank(device) == 2 && !is_selected(device, names)) {
      ggml_backend_unload(ggml_backend_dev_backend_reg(device));
    }
  }
  for (int i = 0; i < kMaxBackends && get_device_rank(get_selected_device(names, i)) < 2; ++i) {
    gpus[i] = get_selected_device(names, i);
  }
  struct llama_model_params parameters = llama_model_default_params();
  if (*names) parameters.devices = gpus;
  parameters.n_gpu_layers = gpu_layers < 0 ? 9999 : gpu_layers;
  return llama_model_load_from_file(path, parameters);
}

// Returns the number of tokens, or -1 if the model has no tokenizer.
int tokenize_prompt(struct llama_model* model, const char* text, int length, int32_t* tokens,
                    int capacity) {
  const struct llama_vocab* vocabulary = llama_model_get_vocab(model);
  if (llama_vocab_type(vocabulary) == LLAMA_VOCAB_TYPE_NONE) return -1;
  return llama_tokenize(vocabulary, text, length, tokens, capacity, true, true);
}

// `callback` may be NULL. Returns NULL on failure.
struct llama_context* open_context(struct llama_model* model, int token_count, int threads,
                                   enum ggml_type cache_type, bool allows_flash_attention,
                                   ggml_backend_sched_eval_callback callback) {
  struct llama_context_params parameters = llama_context_default_params();
  // Backends offer their fast kernels only for a multiple of 256 positions.
  parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = GGML_PAD(token_count, 256);
  parameters.n_threads = parameters.n_threads_batch = threads;
  parameters.type_k = parameters.type_v = cache_type;
  parameters.pooling_type = LLAMA_POOLING_TYPE_NONE;
  if (!allows_flash_attention) parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  parameters.cb_eval = callback;
  struct llama_context* context = llama_init_from_model(model, parameters);
  if (context && !llama_get_memory(context)) llama_set_embeddings(context, true);
  return context;
}

// Returns the length of a token's logits, or of its hidden state in an encoder.
int get_output_width(struct llama_context* context) {
  const struct llama_model* model = llama_get_model(context);
  return llama_get_memory(context) ? llama_vocab_n_tokens(llama_model_get_vocab(model))
                                   : llama_model_n_embd(model);
}

// Runs `count` of `tokens` from position `first`, and stores their rows of `outputs`. Returns the
// status of llama_decode.
int decode_tokens(struct llama_context* context, const int32_t* tokens, int first, int count,
                  float* outputs) {
  struct llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = tokens[first + i];
    batch.pos[i] = first + i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = true;
  }
  const int status = llama_decode(context, batch);
  const size_t width = get_output_width(context);
  for (int i = 0; i < count && status == 0; ++i) {
    const float* row = llama_get_memory(context) ? llama_get_logits_ith(context, i)
                                                 : llama_get_embeddings_ith(context, i);
    memcpy(outputs + (first + i) * width, row, width * sizeof(float));
  }
  llama_batch_free(batch);
  return status;
}
