/* What the stand-ins for CUDA and HIP share: GPUs whose kernels run on the simulator.
 *
 * They are as lazy as the vendors' rules allow: queued work runs only when something waits for it,
 * and a copy reads its source only then. So a missing wait gives a wrong result. A call that breaks
 * a rule is refused, and noted among the complaints. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/simulator.h"

enum { MOST = 1024, TEXT_BYTES = 1 << 20 };

/* ---- What tests set and read ---- */

int stand_in_devices = 1, stand_in_version;
char stand_in_architectures[4][64], stand_in_kernels[4096];
int64_t stand_in_free_bytes = 1 << 30;
/* The call of this name fails with this code, after so many that succeed. */
char stand_in_failing[64];
int stand_in_failure, stand_in_spared;
char stand_in_calls[TEXT_BYTES], stand_in_complaints[TEXT_BYTES];
int stand_in_blocks, stand_in_modules, stand_in_events, stand_in_graphs, stand_in_queued;
int64_t stand_in_cluster[3];
int stand_in_faulted;
/* Given the code that is about to be loaded, it may set `stand_in_kernels`. */
void (*stand_in_before_loading)(const void *image, size_t bytes);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool started;

static void note(char *text, const char *words) {
  size_t length = strlen(text);
  snprintf(text + length, TEXT_BYTES - length, "%s\n", words);
}

static int begin_call(const char *name) {
  pthread_mutex_lock(&lock);
  note(stand_in_calls, name);
  return !strcmp(name, stand_in_failing) && stand_in_spared-- <= 0 ? stand_in_failure : 0;
}

static void end_call(int *unused) { pthread_mutex_unlock(&lock); }

/* The including file defines FAIL(code), INVALID, FAULT, OUT_OF_MEMORY, NOT_READY and `current()`. */
#define REQUIRE(condition) \
  if (!(condition)) return note(stand_in_complaints, #condition), FAIL(INVALID)
#define CALL \
  __attribute__((cleanup(end_call))) int injected = begin_call(__func__); \
  if (injected) return FAIL(injected)
#define DEVICE_CALL \
  CALL; \
  REQUIRE(started && current() >= 0); \
  if (stand_in_faulted) return FAIL(FAULT)

/* ---- Streams ---- */

typedef struct Stream Stream;

typedef struct {
  void *library;
  const char *image;
  size_t image_bytes;
  int device, warp_size, pending;
} Module;

typedef struct {
  Module *module;
  tk_simulated_kernel code;
  int shared_bytes;
} Kernel;

typedef struct {
  Stream *stream;
  int64_t position;
} Event;

/* A launch, a wait for an event, or else a copy. */
typedef struct Work {
  struct Work *next;
  Kernel *kernel;
  tk_launch launch;
  Event awaited;
  void *to;
  const void *from;
  size_t bytes;
  _Alignas(16) char parameters[];
} Work;

struct Stream {
  Work *first, *last;
  int64_t asked, done;
  int device;
  bool blocking;
};

/* The first is the default stream. */
static Stream streams[MOST];
static int stream_count = 1;

static bool is_stream(const void *handle) {
  return (const Stream *)handle > streams && (const Stream *)handle < streams + stream_count;
}

/* The executor of PTX, if it is linked in, has its own. */
__attribute__((weak)) bool run_launch(tk_simulated_kernel kernel, const tk_launch *launch, const void *parameters,
                                      int warp_size, uint64_t seed, char *fault) {
  return tk_simulator_run(kernel, launch, parameters, warp_size, seed, fault);
}

static void run_until(Stream *stream, int64_t position) {
  while (stream->done < position) {
    Work *work = stream->first;
    char fault[TK_SIMULATOR_FAULT_BYTES];
    if (work->kernel) {
      work->kernel->module->pending--;
      stand_in_faulted |= !run_launch(work->kernel->code, &work->launch, work->parameters,
                                      work->kernel->module->warp_size, (uint64_t)stream->done, fault);
      if (*fault) note(stand_in_complaints, fault);
    } else if (work->awaited.stream) {
      run_until(work->awaited.stream, work->awaited.position);
    } else {
      memcpy(work->to, work->from, work->bytes);
    }
    stream->first = work->next;
    stream->done++;
    stand_in_queued--;
    free(work);
  }
}

static void append(Stream *stream, Work work, const void *parameters) {
  Work *copy = malloc(sizeof work + (size_t)work.launch.parameter_bytes);
  *copy = work;
  if (parameters) memcpy(copy->parameters, parameters, (size_t)work.launch.parameter_bytes);
  *(stream->first ? &stream->last->next : &stream->first) = copy;
  stream->last = copy;
  stream->asked++;
  stand_in_queued++;
}

static void enqueue(Stream *stream, Work work, const void *parameters) {
  for (Stream *other = streams; other < streams + stream_count; other++) {
    bool take_turns = (stream == streams && other->blocking) || (other == streams && stream->blocking);
    if (take_turns && other->first) append(stream, (Work){.awaited = {other, other->asked}}, NULL);
  }
  append(stream, work, parameters);
}

static int finish(Stream *stream) {
  run_until(stream, stream->asked);
  return stand_in_faulted ? FAIL(FAULT) : 0;
}

static int finish_all(void) {
  for (int i = 0; i < stream_count; i++) finish(&streams[i]);
  return stand_in_faulted ? FAIL(FAULT) : 0;
}

static Stream *new_stream(bool blocking) {
  streams[stream_count] = (Stream){.device = current(), .blocking = blocking};
  return &streams[stream_count++];
}

#define REQUIRE_OWN(stream) REQUIRE(is_stream(stream) && ((Stream *)stream)->device == current())

static int create_event(void *event) {
  *(Event **)event = calloc(1, sizeof(Event));
  stand_in_events++;
  return 0;
}

static int destroy_event(void *event) {
  free(event);
  stand_in_events--;
  return 0;
}

static int record_event(Event *event, Stream *stream) {
  REQUIRE_OWN(stream);
  *event = (Event){stream, stream->asked};
  return 0;
}

static int query_event(const Event *event) {
  REQUIRE(event->stream);
  return event->stream->done < event->position ? FAIL(NOT_READY) : 0;
}

static int await_event(Stream *stream, const Event *event) {
  REQUIRE(event->stream && (stream == streams || is_stream(stream)));
  enqueue(stream, (Work){.awaited = *event}, NULL);
  return 0;
}

/* ---- Memory ---- */

static struct {
  void *memory;
  int64_t bytes;
} blocks[MOST];

static int allocate(void *memory, size_t bytes) {
  REQUIRE(bytes > 0 && stand_in_blocks < MOST);
  if (bytes > (size_t)stand_in_free_bytes) return FAIL(OUT_OF_MEMORY);
  stand_in_free_bytes -= blocks[stand_in_blocks].bytes = (int64_t)bytes;
  *(void **)memory = blocks[stand_in_blocks++].memory = tk_simulator_allocate((int64_t)bytes);
  return 0;
}

static int release(void *memory) {
  int at = 0;
  while (at < stand_in_blocks && blocks[at].memory != memory) at++;
  REQUIRE(at < stand_in_blocks && tk_simulator_release(memory));
  stand_in_free_bytes += blocks[at].bytes;
  blocks[at] = blocks[--stand_in_blocks];
  return 0;
}

static int copy(void *to, bool to_device, const void *from, bool from_device, size_t bytes, void *stream) {
  REQUIRE_OWN(stream);
  REQUIRE(tk_simulator_owns(to, (int64_t)bytes) == to_device);
  REQUIRE(tk_simulator_owns(from, (int64_t)bytes) == from_device);
  REQUIRE((char *)to + bytes <= (const char *)from || (const char *)from + bytes <= (char *)to);
  enqueue(stream, (Work){.to = to, .from = from, .bytes = bytes}, NULL);
  return 0;
}

/* ---- Kernels ---- */

static int load(void *handle, const void *image, size_t bytes, int warp_size) {
  if (stand_in_before_loading) stand_in_before_loading(image, bytes);
  void *library = dlopen(stand_in_kernels, RTLD_NOW);
  REQUIRE(library);
  Module *module = *(Module **)handle = malloc(sizeof(Module));
  *module = (Module){library, image, bytes, current(), warp_size, 0};
  stand_in_modules++;
  return 0;
}

static int unload(Module *module) {
  REQUIRE(!module->pending && module->device == current());
  module->device = -1;
  stand_in_modules--;
  return 0;
}

/* The name must be in the vendor's image, and in the simulator's, whose code is what runs. */
static bool find_kernel(void *handle, Module *module, const char *name, int shared_bytes) {
  void *code = dlsym(module->library, name);
  if (!code || !memmem(module->image, module->image_bytes, name, strlen(name))) return false;
  Kernel *kernel = *(Kernel **)handle = malloc(sizeof(Kernel));
  *kernel = (Kernel){module, (tk_simulated_kernel)code, shared_bytes};
  return true;
}

static int launch(Kernel *kernel, tk_launch sizes, void *stream, const void *parameters) {
  REQUIRE_OWN(stream);
  REQUIRE(kernel->module->device == current());
  REQUIRE(sizes.shared_bytes <= kernel->shared_bytes && sizes.parameter_bytes <= 4096);
  kernel->module->pending++;
  enqueue(stream, (Work){.kernel = kernel, .launch = sizes}, parameters);
  return 0;
}

/* ---- Graphs, which must be chains of launches. An instance is a copy. ---- */

typedef struct {
  Kernel *kernel;
  tk_launch sizes;
  char parameters[4096];
} Node;

typedef struct Graph {
  const struct Graph *origin;
  size_t count;
  Node nodes[MOST];
} Graph;

/* An instance of `origin`, or with none an empty graph. */
static int create_graph(void *handle, const Graph *origin) {
  Graph *graph = *(Graph **)handle = calloc(1, sizeof(Graph));
  graph->origin = origin;
  if (origin) memcpy(graph->nodes, origin->nodes, (graph->count = origin->count) * sizeof(Node));
  stand_in_graphs++;
  return 0;
}

static int destroy_graph(void *graph) {
  free(graph);
  stand_in_graphs--;
  return 0;
}

static int append_node(void *handle, Graph *graph, Node *const *before, size_t count) {
  Node *added = &graph->nodes[graph->count];
  REQUIRE(graph->count < MOST && (graph->count ? count == 1 && *before == added - 1 : !count));
  graph->count++;
  *(Node **)handle = added;
  return 0;
}

static int set_node(Node *node, void *kernel, tk_launch sizes, const void *parameters) {
  *node = (Node){kernel, sizes};
  memcpy(node->parameters, parameters, (size_t)sizes.parameter_bytes);
  return 0;
}

static int launch_graph(const Graph *graph, void *stream) {
  int status = 0;
  for (const Node *node = graph->nodes; node < graph->nodes + graph->count && !status; node++)
    status = launch(node->kernel, node->sizes, stream, node->parameters);
  return status;
}

/* ---- For a test that plays another library on the same GPU. A null stream is the default one. ---- */

void *stand_in_stream(void) { return new_stream(false); }
void *stand_in_allocate(size_t bytes) { return tk_simulator_allocate((int64_t)bytes); }
void stand_in_finish(Stream *stream) { finish(stream ? stream : streams); }

void stand_in_copy(Stream *stream, void *to, const void *from, size_t bytes) {
  enqueue(stream ? stream : streams, (Work){.to = to, .from = from, .bytes = bytes}, NULL);
}

void stand_in_order(Stream *earlier, Stream *later) {
  enqueue(later, (Work){.awaited = {earlier, earlier->asked}}, NULL);
}

int stand_in_current(void) { return current(); }
