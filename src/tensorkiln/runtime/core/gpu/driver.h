/* What the runtime asks of a GPU, whoever made it.
 *
 * A function that returns an int gives a `tk_status`, and on failure leaves its reason in
 * `tk_problem()`. All of a GPU's work goes to one stream, which runs it in order. */
#ifndef TENSORKILN_DRIVER_H
#define TENSORKILN_DRIVER_H

#include <stdbool.h>
#include <stddef.h>

#include "../abi.h"
#include "../problem.h"

enum { TK_PATH_BYTES = 4096 };

typedef struct tk_driver tk_driver;

typedef struct {
  int64_t grid[3], block[3];
  int64_t block_threads, axis_threads; /* The latter: along one axis of the whole grid. */
  int64_t cluster_blocks, shared_bytes, parameter_bytes;
} tk_limits;

typedef struct {
  const tk_driver *driver;
  int index;
  char name[256];
  char architecture[256]; /* Such as "sm_90" or "gfx942:sramecc+:xnack-". */
  size_t memory_bytes;
  tk_limits limits;
  int handle;
  void *context, *stream;
} tk_gpu;

typedef struct {
  const void *image; /* It must outlive the module, and be followed by a zero byte. */
  size_t image_bytes;
  int64_t kernel_count;
  const char **names;
  void **kernels; /* `load` fills these in. */
  void *handle;
  int warp_size; /* These two are for the simulator. */
  uint64_t seed;
} tk_module;

typedef enum { TK_TO_DEVICE, TK_TO_HOST, TK_WITHIN_DEVICE } tk_direction;

/* A graph is a fixed number of launches in a row, without clusters. Each is set, in order, before it first
 * runs. Later its parameters may be set again, which leaves the runs that were asked for as they are. */
typedef struct {
  int (*create)(tk_gpu *gpu, int count, void **graph);
  int (*set)(tk_gpu *gpu, void *graph, int position, const tk_module *module, const tk_launch *launch,
             const void *parameters);
  int (*run)(tk_gpu *gpu, void *graph);
  void (*destroy)(tk_gpu *gpu, void *graph);
  bool can_amend; /* Otherwise no launch is set again. */
} tk_graphs;

struct tk_driver {
  int version, device_count;
  bool slow_to_allocate; /* Then memory is kept for reuse. */

  /* Fills in the GPU's description from its `index`, and claims nothing on it. */
  int (*describe)(tk_gpu *gpu);
  int (*open)(tk_gpu *gpu);
  /* All the rest are called between these two, which leave the thread's own GPU as they found it. */
  int (*enter)(tk_gpu *gpu, int *saved);
  int (*leave)(tk_gpu *gpu, int saved);

  int (*allocate)(tk_gpu *gpu, int64_t bytes, void **memory);
  int (*release)(tk_gpu *gpu, void *memory);
  int (*make_read_only)(tk_gpu *gpu, void *memory); /* Where that can be enforced. */
  int (*copy)(tk_gpu *gpu, tk_direction direction, void *to, const void *from, int64_t bytes);
  int (*load)(tk_gpu *gpu, tk_module *module);
  int (*unload)(tk_gpu *gpu, tk_module *module);
  int (*launch)(tk_gpu *gpu, const tk_module *module, const tk_launch *launch, const void *parameters);

  int (*wait)(tk_gpu *gpu, bool for_every_stream);
  /* An event marks the work asked for so far. `reached` destroys it once that work is done. */
  int (*mark)(tk_gpu *gpu, void **event);
  int (*reached)(tk_gpu *gpu, void *event, bool *done);
  /* Makes someone else's stream wait for the work asked for so far. */
  int (*hand_over)(tk_gpu *gpu, void *stream);
  const tk_graphs *graphs; /* If it has any. */
};

/* Opens a vendor's library, for good, and starts it. TK_INVALID_ARGUMENT says that it did not open. */
int tk_vendor_driver(bool is_hip, const char *path, const tk_driver **driver);
const tk_driver *tk_simulator_driver(void);
/* The driver for "cuda", "hip" or "gpu-sim". `named`, unless it is NULL, is the only library to try.
 * `library` gets the name of the one that opened, if any did. */
int tk_find_driver(const char *platform, const char *named, const tk_driver **driver, char library[TK_PATH_BYTES]);

#endif
