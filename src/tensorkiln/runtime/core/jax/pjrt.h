/* Our side of PJRT, the interface through which JAX drives a back end, as of its version 0.115.
 * There is one device. One lock guards the queue, and all that buffers and events share between threads. */
#ifndef TENSORKILN_PJRT_H
#define TENSORKILN_PJRT_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PJRT_HEADER size_t struct_size; void *extension_start

enum { CANCELLED = 1, INVALID_ARGUMENT = 3, RESOURCE_EXHAUSTED = 8, UNIMPLEMENTED = 12, INTERNAL = 13 };
enum { PJRT_TOKEN = 23 }; /* A type of element. */

typedef struct { const void *vtable; int code; const char *message; } Error;
typedef struct Event Event;
typedef struct { const void *vtable; const char *kind; int id; const void *key; void *user_data; } Memory;
typedef struct { PJRT_HEADER; char *code; size_t code_size; const char *format; size_t format_size; } pjrt_Program;
typedef struct {
  PJRT_HEADER; const char *name; size_t name_size; int type; union { const void *list; float number; };
  size_t value_size;
} pjrt_NamedValue;

/* Memory that buffers and running calls share. */
typedef struct {
  atomic_int holders;
  void *data;
  bool is_ours;
  int queued;         /* How many of the holders are calls in the queue. */
  struct Job *writer; /* The last of those that write it. */
  Error *failure;     /* Of the call that should have filled it. */
  void (*release)(void *data, void *argument); /* Of what is not. */
  void *argument;
} Storage;

typedef struct {
  Storage *storage; /* NULL once it is deleted, unless it is lent. */
  int lent;
  bool is_deleted;
  uint64_t used_in; /* The latest call that took it, doubled; plus one if it was donated there. */
  int type;
  Memory *memory;
  int64_t bytes;
  size_t rank;
  int64_t shape[];
} Buffer;

/* Defines the function in a slot of PJRT's table, with the first fields of its one parameter. */
#define PJRT(slot, name, ...) \
  typedef struct { PJRT_HEADER; __VA_ARGS__ } pjrt_##name##_Args; \
  static Error *name(pjrt_##name##_Args *a); \
  __attribute__((constructor)) static void list_##name(void) { tk_pjrt_slots[slot] = name; } \
  static Error *name(pjrt_##name##_Args *a)

/* The slots of the extensions follow those of the table itself. */
enum { PJRT_SLOTS = 138, LAYOUTS = PJRT_SLOTS, FOREIGN = LAYOUTS + 7, ALL_SLOTS = FOREIGN + 3 };
extern void *tk_pjrt_slots[ALL_SLOTS];

#define GIVE_TEXT(field, text) (a->field = (text), a->field##_size = strlen(a->field), NULL)

extern void *const tk_pjrt_device;
extern Memory tk_pjrt_memories[3];
extern Error tk_pjrt_no_memory, tk_pjrt_interrupted;

Error *tk_pjrt_error(int code, const char *message);
void tk_pjrt_keep(void *anything); /* A deleter that does nothing. */
void tk_pjrt_lock(void);
void tk_pjrt_unlock(void);
void tk_pjrt_wait(bool is_brief); /* With the lock, until the queue changes; or if it is brief, for 50 ms at most. */
void tk_pjrt_tell_waiters(void);
void tk_pjrt_reset_lock(void);
void tk_pjrt_watch_forks(void);

Event *tk_event_ready(Error *error); /* With none, or with one of the two above. */
/* It heads a list, and lasts until it is both set and destroyed. NULL if there is no memory. */
Event *tk_event_pending(Event *others);
void tk_events_set(Event *list, Error *error);
Event *tk_event_of(const Buffer *buffer); /* Of its being filled. */
void tk_queue_note_need(void);            /* The caller wants a result now. */

int tk_pjrt_type(const char *name); /* From NumPy's name; 0 if PJRT has no such type. */
const char *tk_pjrt_type_name(int type);
/* It has no storage yet. NULL if there is no memory, or no such type. */
Buffer *tk_pjrt_buffer(int type, size_t rank, const int64_t *shape, Memory *memory);
void tk_pjrt_drop(Buffer *buffer);
Storage *tk_storage_take(int64_t bytes);
void tk_storage_drop(Storage *storage); /* NULL is allowed. */
/* Like all layouts that we give, it is row-major, and is owned by nobody. */
static inline void *tk_pjrt_layout(size_t rank) { return (void *)(rank + 1); }

#endif
