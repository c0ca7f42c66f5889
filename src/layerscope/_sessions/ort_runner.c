/* Times an ONNX model with libonnxruntime.so, on a device that has no Python.
 *
 *   layerscope-ort-runner MODEL THREADS OPTIMIZE PROFILE [NAME TYPE DIMS FILE]...
 *
 * OPTIMIZE and PROFILE are 0 or 1. Each input has its ONNX element type as a number, its sizes
 * with commas, and a file of raw bytes. Files are written to the working folder.
 *
 * It speaks the worker's protocol: a JSON command on each line of standard input, such as
 * ["sample", [10]], and a marked line of JSON in answer. The commands are in `main`.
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

static const OrtApi *ort;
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
  void *library = dlopen("libonnxruntime.so", RTLD_NOW);
  if (!library) {
    fprintf(stderr, "layerscope-ort-runner: %s\n", dlerror());
    exit(127); /* as the loader does for a library that is linked */
  }
  const OrtApiBase *(*get_base)(void) = (const OrtApiBase *(*)(void))dlsym(library, "OrtGetApiBase");
  if (!get_base) fail("libonnxruntime.so", "it has no OrtGetApiBase");
  version = get_base()->GetVersionString();
  if (!(ort = get_base()->GetApi(API_VERSION))) fail("ONNX Runtime is too old", version);
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
}

static OrtValue *read_input(const char *type, char *dims, const char *path) {
  int64_t shape[MAX_RANK];
  size_t rank = 0;
  for (char *dim = strtok(dims, ","); dim && rank < MAX_RANK; dim = strtok(NULL, ","))
    shape[rank++] = atoll(dim);
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) fail(path, "can't read it");
  size_t size = (size_t)ftell(file);
  void *data = zeros(size, 1);
  rewind(file);
  if (fread(data, 1, size, file) != size) fail(path, "can't read it");
  fclose(file);
  OrtMemoryInfo *cpu;
  OrtValue *value;
  check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
  check(ort->CreateTensorWithDataAsOrtValue(cpu, data, size, shape, rank,
                                            (ONNXTensorElementDataType)atoi(type), &value));
  return value;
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

static void open_session(const char *model, int threads, int optimize, int profile) {
  OrtEnv *env;
  OrtSessionOptions *options;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "layerscope", &env));
  check(ort->CreateSessionOptions(&options));
  check(ort->SetIntraOpNumThreads(options, threads));
  if (!optimize) check(ort->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
  if (profile) {
    check(ort->EnableProfiling(options, "trace"));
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

static double timed_run(void) {
  double start = now_us();
  for (size_t i = 0; i < output_count; i++) {
    if (outputs[i]) ort->ReleaseValue(outputs[i]);
    outputs[i] = NULL;
  }
  check(ort->Run(session, NULL, input_names, (const OrtValue *const *)inputs, input_count,
                 output_names, output_count, outputs));
  return now_us() - start;
}

static void begin_answer(void) { printf("\n@layerscope {\"result\": "); }

static void answer_open(char **argv) {
  double start = now_us();
  open_session(argv[1], atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));
  double load_us = now_us() - start, first_run_us = timed_run();
  begin_answer();
  printf("{\"load_us\": %.3f, \"first_run_us\": %.3f}", load_us, first_run_us);
}

static void answer_sample(size_t count) {
  double *times = zeros(count, sizeof *times);
  for (size_t i = 0; i < count; i++) times[i] = timed_run();
  begin_answer();
  printf("[");
  for (size_t i = 0; i < count; i++) printf("%s%.3f", i ? ", " : "", times[i]);
  printf("]");
  free(times);
}

/* Bytes in an element of each ONNX type; 0 where there is no plain array, as for strings. */
static const size_t ELEMENT_BYTES[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2};

/* Appends the tensor's bytes to the file, and prints `[type, [dims]], `; or else `false, `. */
static void save_tensor(OrtValue *value, FILE *file) {
  OrtTensorTypeAndShapeInfo *info;
  ONNXTensorElementDataType type;
  size_t rank, count;
  int64_t shape[MAX_RANK];
  void *data;
  check(ort->GetTensorTypeAndShape(value, &info));
  check(ort->GetTensorElementType(info, &type));
  check(ort->GetDimensionsCount(info, &rank));
  check(ort->GetTensorShapeElementCount(info, &count));
  size_t size = (size_t)type < sizeof ELEMENT_BYTES / sizeof(size_t) ? ELEMENT_BYTES[type] : 0;
  if (!size || rank > MAX_RANK) {
    printf("false, ");
    return;
  }
  check(ort->GetDimensions(info, shape, rank));
  check(ort->GetTensorMutableData(value, &data));
  if (count && fwrite(data, size, count, file) != count) fail("outputs.bin", "No space left");
  printf("[%d, [", (int)type);
  for (size_t i = 0; i < rank; i++) printf("%s%lld", i ? ", " : "", (long long)shape[i]);
  printf("]], ");
}

static void save_value(OrtValue *value, FILE *file) {
  enum ONNXType kind = ONNX_TYPE_UNKNOWN;
  if (value) check(ort->GetValueType(value, &kind));
  if (kind == ONNX_TYPE_TENSOR) {
    save_tensor(value, file);
  } else if (kind == ONNX_TYPE_SEQUENCE) {
    size_t count;
    check(ort->GetValueCount(value, &count));
    for (size_t i = 0; i < count; i++) {
      OrtValue *item;
      check(ort->GetValue(value, (int)i, allocator, &item));
      save_value(item, file);
    }
  } else {
    printf("false, ");
  }
}

/* Of the latest run. The list ends with null. */
static void answer_outputs(void) {
  FILE *file = fopen("outputs.bin", "wb");
  if (!file) fail("outputs.bin", "can't write it");
  begin_answer();
  printf("[");
  for (size_t i = 0; i < output_count; i++) save_value(outputs[i], file);
  if (fclose(file)) fail("outputs.bin", "No space left");
  printf("null]");
}

static void answer_trace(void) {
  char *path;
  check(ort->SessionEndProfiling(session, allocator, &path));
  begin_answer();
  printf("\"%s\"", path);
}

static void answer_finish(void) {
  char line[256];
  long long peak_kib = 0;
  FILE *status = fopen("/proc/self/status", "r");
  while (status && fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %lld", &peak_kib);
  if (status) fclose(status);
  begin_answer();
  printf("{\"peak_memory_bytes\": %lld, \"version\": \"%s\"}", peak_kib * 1024, version);
}

int main(int argc, char **argv) {
  if (argc < 5 || (argc - 5) % 4)
    fail("usage", "MODEL THREADS OPTIMIZE PROFILE [NAME TYPE DIMS FILE]...");
  load_library();
  read_inputs(argv + 5, (size_t)(argc - 5) / 4);
  char line[256];
  while (fgets(line, sizeof line, stdin)) {
    char command[16] = "";
    size_t count = 0;
    sscanf(line, "[\"%15[a-z]\", [%zu", command, &count);
    if (!strcmp(command, "open")) answer_open(argv);
    else if (!session) fail(command, "the first command is open");
    else if (!strcmp(command, "sample")) answer_sample(count);
    else if (!strcmp(command, "outputs")) answer_outputs();
    else if (!strcmp(command, "trace")) answer_trace();
    else if (!strcmp(command, "finish")) answer_finish();
    else fail(command, "no such command");
    printf("}\n");
    fflush(stdout);
  }
  _Exit(0); /* the library's own teardown may wait on its threads */
}
