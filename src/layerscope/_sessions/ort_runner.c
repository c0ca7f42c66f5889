/* Times an ONNX model with libonnxruntime.so, on a device that has no Python.
 *
 *   layerscope-ort-runner MODEL THREADS OPTIMIZE PROFILE [NAME TYPE DIMS FILE]...
 *
 * OPTIMIZE and PROFILE are 0 or 1. Each input has its ONNX element type as a number, its sizes
 * with commas, and a file of raw bytes. Files are written to the working folder.
 *
 * It speaks the worker's protocol: a JSON command on each line of standard input, such as
 * ["sample", [10]], and a marked line of JSON in answer. After a tab, a line may hold the bytes of
 * its tensors in Base64. The commands are in `main`.
 */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "onnxruntime_c_api.h"

/* Older than any header, so that one build suits whichever library it meets. */
#define API_VERSION 10
#define MAX_RANK 32
#define MAX_OPTIONS 64

static void *library;
static const OrtApiBase *base;
static const OrtApi *ort;
static char *provider; /* its name, then keys and values: each ends in 0, and the last is empty */
static const char *version;
static OrtAllocator *allocator;
static OrtSession *session;
static size_t input_count, output_count;
static const char **input_names, **output_names;
static OrtValue **inputs, **outputs;

static void fail(const char *what, const char *why) {
  fprintf(stderr, "layerscope-ort-runner: %s: %s\n", what, why);
  exit(1);
}

static void check(OrtStatus *status) {
  if (status) fail("ONNX Runtime", ort->GetErrorMessage(status));
}

static void *zeros(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) fail("calloc", "out of memory");
  return memory;
}

static double now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void load_library(void) {
  setenv("ORT_DISABLE_TELEMETRY", "1", 0);
  library = dlopen("libonnxruntime.so", RTLD_NOW);
  if (!library) {
    fprintf(stderr, "layerscope-ort-runner: %s\n", dlerror());
    exit(127); /* as the loader does for a library that is linked */
  }
  const OrtApiBase *(*get_base)(void) = (const OrtApiBase *(*)(void))dlsym(library, "OrtGetApiBase");
  if (!get_base) fail("libonnxruntime.so", "it has no OrtGetApiBase");
  base = get_base();
  version = base->GetVersionString();
  if (!(ort = base->GetApi(API_VERSION))) fail("ONNX Runtime is too old", version);
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
}

/* Wraps bytes as a tensor. `dims` is a list of sizes with commas, which ends at anything else. */
static OrtValue *make_tensor(long type, char *dims, void *data, size_t size) {
  static OrtMemoryInfo *cpu;
  int64_t shape[MAX_RANK];
  size_t rank = 0;
  for (; *dims >= '0' && *dims <= '9' && rank < MAX_RANK; dims += *dims == ',')
    shape[rank++] = strtoll(dims, &dims, 10);
  OrtValue *value;
  if (!cpu) check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
  check(ort->CreateTensorWithDataAsOrtValue(cpu, data, size, shape, rank,
                                            (ONNXTensorElementDataType)type, &value));
  return value;
}

static OrtValue *read_input(const char *type, char *dims, const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) fail(path, "can't read it");
  size_t size = (size_t)ftell(file);
  void *data = zeros(size, 1);
  rewind(file);
  if (fread(data, 1, size, file) != size) fail(path, "can't read it");
  fclose(file);
  return make_tensor(atol(type), dims, data, size);
}

static void read_inputs(char **words, size_t count) {
  input_count = count;
  input_names = zeros(count, sizeof *input_names);
  inputs = zeros(count, sizeof *inputs);
  for (size_t i = 0; i < count; i++, words += 4) {
    input_names[i] = words[0];
    inputs[i] = read_input(words[1], words[2], words[3]);
  }
}

/* NNAPI, TensorRT and DirectML each have a function that takes one number: flags or a device. */
static void append_provider(OrtSessionOptions *options) {
  const char *keys[MAX_OPTIONS], *values[MAX_OPTIONS], *word = provider + strlen(provider) + 1;
  size_t count = 0;
  for (; *word && count < MAX_OPTIONS; word += strlen(word) + 1, count++) {
    keys[count] = word;
    values[count] = word += strlen(word) + 1;
  }
  const char *names[][3] = {{"Nnapi", "Nnapi", "flags"},
                            {"Tensorrt", "Tensorrt", "device_id"},
                            {"Dml", "DML", "device_id"}};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    if (strcmp(provider, names[i][0])) continue;
    char symbol[64];
    snprintf(symbol, sizeof symbol, "OrtSessionOptionsAppendExecutionProvider_%s", names[i][1]);
    OrtStatus *(*append)(OrtSessionOptions *, int) =
        (OrtStatus * (*)(OrtSessionOptions *, int)) dlsym(library, symbol);
    if (!append) fail(provider, "this libonnxruntime.so was built without that provider");
    if (count > 1 || (count && strcmp(keys[0], names[i][2]))) fail("its only option is", names[i][2]);
    check(append(options, count ? atoi(values[0]) : 0));
    return;
  }
#if ORT_API_VERSION >= 12
  const OrtApi *newer = base->GetApi(12);
  const char *name = strcmp(provider, "Xnnpack") ? provider : "XNNPACK";
  if (!newer) fail("ONNX Runtime is too old for providers", version);
  check(newer->SessionOptionsAppendExecutionProvider(options, name, keys, values, count));
#else
  fail(provider, "the runner was built with headers that are too old for providers");
#endif
}

static void open_session(const char *model, int threads, int optimize, int profile) {
  OrtEnv *env;
  OrtSessionOptions *options;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "layerscope", &env));
  check(ort->CreateSessionOptions(&options));
  check(ort->SetIntraOpNumThreads(options, threads));
  if (!optimize) check(ort->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
  if (provider) append_provider(options);
  if (profile) check(ort->EnableProfiling(options, "trace"));
  if (profile && !provider) { /* a provider's compiled parts can't be saved */
    check(ort->SetOptimizedModelFilePath(options, "optimized.onnx"));
    check(ort->AddSessionConfigEntry(
        options, "session.optimized_model_external_initializers_file_name", "optimized.data"));
  }
  check(ort->CreateSession(env, model, options, &session));
  check(ort->SessionGetOutputCount(session, &output_count));
  output_names = zeros(output_count, sizeof *output_names);
  outputs = zeros(output_count, sizeof *outputs);
  for (size_t i = 0; i < output_count; i++)
    check(ort->SessionGetOutputName(session, i, allocator, (char **)&output_names[i]));
}

static double timed_run(OrtValue **feeds) {
  double start = now_us();
  for (size_t i = 0; i < output_count; i++) {
    if (outputs[i]) ort->ReleaseValue(outputs[i]);
    outputs[i] = NULL;
  }
  check(ort->Run(session, NULL, input_names, (const OrtValue *const *)feeds, input_count,
                 output_names, output_count, outputs));
  return now_us() - start;
}

static void begin_answer(void) { printf("\n@layerscope {\"result\": "); }

static void answer_open(char **argv) {
  double start = now_us();
  open_session(argv[1], atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));
  double load_us = now_us() - start, first_run_us = timed_run(inputs);
  begin_answer();
  printf("{\"load_us\": %.3f, \"first_run_us\": %.3f, \"protocol\": 2}}", load_us, first_run_us);
}

static void answer_sample(size_t count) {
  double *times = zeros(count, sizeof *times);
  for (size_t i = 0; i < count; i++) times[i] = timed_run(inputs);
  begin_answer();
  printf("[");
  for (size_t i = 0; i < count; i++) printf("%s%.3f", i ? ", " : "", times[i]);
  printf("]}");
  free(times);
}

/* numpy's name for each ONNX type, which ends in its size; "" where there is no plain array. */
static const char *const DTYPES[] = {"",   "f4", "u1", "i1", "u2", "i2", "i4", "i8",
                                     "",   "b1", "f2", "f8", "u4", "u8", "c8", "c16"};
static const char BASE64[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
static unsigned char *payload;
static size_t payload_size;

static unsigned char *decode_base64(const char *text) {
  unsigned char values[256] = {0}, *bytes = zeros(strlen(text), 1), *end = bytes;
  for (int i = 0; i < 64; i++) values[(int)BASE64[i]] = (unsigned char)(i + 1);
  for (unsigned bits = 0, count = 0; values[(unsigned char)*text]; text++) {
    bits = bits << 6 | (values[(unsigned char)*text] - 1u);
    if ((count += 6) >= 8) *end++ = (unsigned char)(bits >> (count -= 8));
  }
  return bytes;
}

static void print_base64(const unsigned char *bytes, size_t size) {
  for (size_t i = 0; i < size; i += 3) {
    unsigned bits = 0;
    for (size_t j = i; j < i + 3; j++) bits = bits << 8 | (j < size ? bytes[j] : 0);
    for (size_t j = 0; j < 4; j++)
      putchar_unlocked(i + j <= size ? BASE64[bits >> (18 - 6 * j) & 63] : '=');
  }
}

/* Appends the tensor's bytes to the payload and prints where they are, or prints null. */
static void print_tensor(OrtValue *value) {
  OrtTensorTypeAndShapeInfo *info;
  ONNXTensorElementDataType type;
  size_t rank, count;
  int64_t shape[MAX_RANK];
  void *data;
  check(ort->GetTensorTypeAndShape(value, &info));
  check(ort->GetTensorElementType(info, &type));
  check(ort->GetDimensionsCount(info, &rank));
  check(ort->GetTensorShapeElementCount(info, &count));
  const char *dtype = (size_t)type < sizeof DTYPES / sizeof *DTYPES ? DTYPES[type] : "";
  if (*dtype && rank <= MAX_RANK) {
    size_t size = count * (size_t)atoi(dtype + 1);
    check(ort->GetDimensions(info, shape, rank));
    check(ort->GetTensorMutableData(value, &data));
    if (!(payload = realloc(payload, payload_size + size + 1))) fail("realloc", "out of memory");
    if (size) memcpy(payload + payload_size, data, size);
    printf("{\"@bytes\": [%zu, %zu], \"dtype\": \"%s\", \"shape\": [", payload_size, size, dtype);
    for (size_t i = 0; i < rank; i++) printf("%s%lld", i ? ", " : "", (long long)shape[i]);
    printf("]}");
    payload_size += size;
  } else {
    printf("null");
  }
  ort->ReleaseTensorTypeAndShapeInfo(info);
}

static void print_value(OrtValue *value) {
  enum ONNXType kind = ONNX_TYPE_UNKNOWN;
  if (value) check(ort->GetValueType(value, &kind));
  if (kind == ONNX_TYPE_TENSOR) {
    print_tensor(value);
  } else if (kind == ONNX_TYPE_SEQUENCE) {
    size_t count;
    check(ort->GetValueCount(value, &count));
    printf("[");
    for (size_t i = 0; i < count; i++) {
      OrtValue *item;
      check(ort->GetValue(value, (int)i, allocator, &item));
      printf("%s", i ? ", " : "");
      print_value(item);
      ort->ReleaseValue(item);
    }
    printf("]");
  } else {
    printf("null");
  }
}

/* Each input, in the order of the command line, is: "TYPE DIMS", {"@bytes": [OFFSET, SIZE]} */
static void answer_infer(char *line) {
  char *text = line + strlen("[\"infer\""), *tab = strchr(line, '\t');
  unsigned char *bytes = decode_base64(tab ? tab + 1 : "");
  OrtValue **feeds = zeros(input_count, sizeof *feeds);
  for (size_t i = 0; i < input_count; i++) {
    char *dims, *open = strchr(text, '"');
    if (!open || !(text = strchr(open, '['))) fail("infer", "an input is missing");
    long type = strtol(open + 1, &dims, 10);
    size_t offset = strtoul(text + 1, &text, 10), size = strtoul(text + 1, &text, 10);
    feeds[i] = make_tensor(type, dims + 1, bytes + offset, size);
  }
  timed_run(feeds);
  begin_answer();
  printf("[");
  payload_size = 0;
  for (size_t i = 0; i < output_count; i++) {
    printf("%s", i ? ", " : "");
    print_value(outputs[i]);
  }
  printf("]}\t");
  print_base64(payload, payload_size);
  for (size_t i = 0; i < input_count; i++) ort->ReleaseValue(feeds[i]);
  free(feeds);
  free(bytes);
}

static void answer_provider(const char *line) {
  const char *tab = strchr(line, '\t');
  provider = (char *)decode_base64(tab ? tab + 1 : "");
  begin_answer();
  printf("null}");
}

static void answer_trace(void) {
  char *path;
  check(ort->SessionEndProfiling(session, allocator, &path));
  begin_answer();
  printf("\"%s\"}", path);
}

static void answer_finish(void) {
  char line[256];
  long long peak_kib = 0;
  FILE *status = fopen("/proc/self/status", "r");
  while (status && fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %lld", &peak_kib);
  if (status) fclose(status);
  begin_answer();
  printf("{\"peak_memory_bytes\": %lld, \"version\": \"%s\"}}", peak_kib * 1024, version);
}

int main(int argc, char **argv) {
  if (argc < 5 || (argc - 5) % 4)
    fail("usage", "MODEL THREADS OPTIMIZE PROFILE [NAME TYPE DIMS FILE]...");
  load_library();
  read_inputs(argv + 5, (size_t)(argc - 5) / 4);
  char *line = NULL;
  size_t capacity = 0;
  while (getline(&line, &capacity, stdin) > 0) {
    char command[16] = "";
    size_t count = 0;
    sscanf(line, "[\"%15[a-z]\", [%zu", command, &count);
    if (!strcmp(command, "open")) answer_open(argv);
    else if (!strcmp(command, "provider")) answer_provider(line);
    else if (!session) fail(command, "the first command is open");
    else if (!strcmp(command, "sample")) answer_sample(count);
    else if (!strcmp(command, "infer")) answer_infer(line);
    else if (!strcmp(command, "trace")) answer_trace();
    else if (!strcmp(command, "finish")) answer_finish();
    else fail(command, "no such command");
    printf("\n");
    fflush(stdout);
  }
  _Exit(0); /* the library's own teardown may wait on its threads */
}
