/* PJRT's buffers: dense, row-major arrays, with a byte for each element of less than one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../file/file.h"
#include "../memory.h"
#include "pjrt.h"

typedef struct {
  PJRT_HEADER; struct { PJRT_HEADER; const int64_t *order; size_t rank; void *tiles[2]; size_t tile_count; } tiled;
  int type;
} pjrt_Buffer_MemoryLayout;

enum { ZERO_COPY = 2 }; /* From this on, the semantics of a host's array allow a loan. */

static const struct {
  const char *name;
  int bytes;
} TYPES[] = {{0}, {"bool", 1}, {"int8", 1}, {"int16", 2}, {"int32", 4}, {"int64", 8}, {"uint8", 1}, {"uint16", 2},
             {"uint32", 4}, {"uint64", 8}, {"float16", 2}, {"float32", 4}, {"float64", 8}, {"bfloat16", 2},
             {"complex64", 8}, {"complex128", 16}, {"float8_e5m2", 1}, {"float8_e4m3fn", 1}, {"float8_e4m3b11fnuz", 1},
             {"float8_e5m2fnuz", 1}, {"float8_e4m3fnuz", 1}, {"int4", 1}, {"uint4", 1}, {"token", 0}, {"int2", 1},
             {"uint2", 1}, {"float8_e4m3", 1}, {"float8_e3m4", 1}, {"float8_e8m0fnu", 1}, {"float4_e2m1fn", 1},
             {"int1", 1}, {"uint1", 1}, {"float6_e2m3fn", 1}, {"float6_e3m2fn", 1}};
enum { TYPE_COUNT = sizeof TYPES / sizeof *TYPES };

const char *tk_pjrt_type_name(int type) { return TYPES[type].name; }

int tk_pjrt_type(const char *name) {
  int type = TYPE_COUNT - 1;
  while (type && strcmp(TYPES[type].name, name)) type--;
  return type;
}

static Storage *new_storage(Storage model) {
  Storage *storage = malloc(sizeof *storage);
  if (storage) *storage = model, storage->holders = 1;
  return storage;
}

Storage *tk_storage_take(int64_t bytes) {
  void *data = tk_memory_take(bytes);
  Storage *storage = data ? new_storage((Storage){.data = data, .is_ours = true}) : NULL;
  if (data && !storage) tk_memory_give(data);
  return storage;
}

void tk_storage_drop(Storage *storage) {
  if (!storage || --storage->holders) return;
  if (storage->is_ours) tk_memory_give(storage->data);
  if (storage->release) storage->release(storage->data, storage->argument);
  free(storage);
}

Buffer *tk_pjrt_buffer(int type, size_t rank, const int64_t *shape, Memory *memory) {
  Buffer *buffer = type > 0 && type < TYPE_COUNT ? malloc(sizeof *buffer + rank * sizeof *shape) : NULL;
  if (!buffer) return NULL;
  *buffer = (Buffer){.type = type, .memory = memory ? memory : tk_pjrt_memories, .rank = rank};
  buffer->bytes = tk_count_bytes(TYPES[type].bytes, (int64_t)rank, shape);
  for (size_t axis = 0; axis < rank; axis++) buffer->shape[axis] = shape[axis];
  return buffer;
}

void tk_pjrt_drop(Buffer *buffer) {
  if (buffer) tk_storage_drop(buffer->storage);
  free(buffer);
}

static Error *refuse_new(Buffer **buffer, int type) {
  tk_pjrt_drop(*buffer);
  *buffer = NULL;
  return type < TYPE_COUNT ? &tk_pjrt_no_memory : tk_pjrt_error(UNIMPLEMENTED, "tensorkiln lacks this type of element");
}

/* Gives a further hold on its storage, which may not be filled yet. */
static Error *hold(Buffer *buffer, Storage **storage) {
  tk_pjrt_lock();
  if ((*storage = buffer->is_deleted ? NULL : buffer->storage)) (*storage)->holders++;
  tk_pjrt_unlock();
  return *storage ? NULL : tk_pjrt_error(INVALID_ARGUMENT, "Buffer has been deleted or donated.");
}

static void end_loan(void *data, void *event) { tk_events_set(event, NULL); }

static bool is_row_major(const pjrt_Buffer_MemoryLayout *layout) {
  if (layout && (layout->type || layout->tiled.tile_count)) return false;
  for (size_t i = 0; layout && i < layout->tiled.rank; i++)
    if (layout->tiled.order[i] != (int64_t)(layout->tiled.rank - 1 - i)) return false;
  return true;
}

static Error *refuse_layout(void) { return tk_pjrt_error(INVALID_ARGUMENT, "tensorkiln's arrays are all row-major"); }

/* Copies runs of `run` bytes, which the `rank` outer axes place. Returns the end of what it wrote. */
static char *gather(char *to, const char *from, size_t rank, const int64_t *shape, const int64_t *strides, size_t run) {
  if (!rank) return (char *)memcpy(to, from, run) + run;
  for (int64_t i = 0; i < *shape; i++, from += *strides)
    if (rank == 1 && run == 4)
      to = (char *)memcpy(to, from, 4) + 4;
    else if (rank == 1 && run == 8)
      to = (char *)memcpy(to, from, 8) + 8;
    else
      to = gather(to, from, rank - 1, shape + 1, strides + 1, run);
  return to;
}

PJRT(22, Client_BufferFromHostBuffer, void *client; void *data; int type; const int64_t *dims; size_t num_dims;
     const int64_t *byte_strides; size_t num_byte_strides; int host_buffer_semantics; void *device; Memory *memory;
     pjrt_Buffer_MemoryLayout *device_layout; Event *done_with_host_buffer; Buffer *buffer;) {
  if (!is_row_major(a->device_layout)) return refuse_layout();
  Buffer *buffer = a->buffer = tk_pjrt_buffer(a->type, a->num_dims, a->dims, a->memory);
  if (!buffer) return refuse_new(&a->buffer, a->type);
  size_t outer = a->num_byte_strides;
  int64_t run = outer ? TYPES[a->type].bytes : buffer->bytes;
  while (outer && (a->dims[outer - 1] == 1 || a->byte_strides[outer - 1] == run)) run *= a->dims[--outer];
  /* Our code needs less alignment. But the array's later changes show through a loan, and on XLA they do so only here.
   * */
  bool is_loan = a->host_buffer_semantics >= ZERO_COPY && !outer && buffer->bytes &&
      (uintptr_t)a->data % TK_ALIGNMENT == 0;
  Event *done = a->done_with_host_buffer = is_loan ? tk_event_pending(NULL) : tk_event_ready(NULL);
  if (!is_loan) buffer->storage = tk_storage_take(buffer->bytes);
  if (is_loan && done) buffer->storage = new_storage((Storage){.data = a->data, .release = end_loan, .argument = done});
  if (!buffer->storage) return refuse_new(&a->buffer, a->type);
  if (!is_loan && buffer->bytes) gather(buffer->storage->data, a->data, outer, a->dims, a->byte_strides, (size_t)run);
  return NULL;
}

PJRT(93, Client_CreateViewOfDeviceBuffer, void *client; void *device_buffer_ptr; const int64_t *dims; size_t num_dims;
     int element_type; pjrt_Buffer_MemoryLayout *layout; void *device; void (*on_delete_callback)(void *, void *);
     void *on_delete_callback_arg; intptr_t stream; Buffer *buffer; Memory *memory;) {
  if (a->layout && (a->layout->type || a->layout->tiled.tile_count ||
      a->num_dims > TK_MOST_RANK)) return refuse_layout();
  Storage view = {.data = a->device_buffer_ptr, .release = a->on_delete_callback,
      .argument = a->on_delete_callback_arg};
  a->buffer = tk_pjrt_buffer(a->element_type, a->num_dims, a->dims, a->memory);
  bool is_view = is_row_major(a->layout);
  if (!a->buffer || !(a->buffer->storage = is_view ? new_storage(view) : tk_storage_take(a->buffer->bytes)))
    return refuse_new(&a->buffer, a->element_type);
  if (is_view) return NULL;
  int64_t strides[TK_MOST_RANK], each = TYPES[a->element_type].bytes, stride = each;
  for (const int64_t *axis = a->layout->tiled.order; axis < a->layout->tiled.order + a->num_dims; axis++)
    strides[*axis] = stride, stride *= a->dims[*axis];
  gather(a->buffer->storage->data, view.data, a->num_dims, a->dims, strides, (size_t)each);
  if (view.release) view.release(view.data, view.argument);
  return NULL;
}

PJRT(112, Client_CreateUninitializedBuffer, void *client; const int64_t *shape_dims; size_t shape_num_dims;
     int shape_element_type; void *shape_layout; void *device; Memory *memory; Buffer *buffer;) {
  a->buffer = tk_pjrt_buffer(a->shape_element_type, a->shape_num_dims, a->shape_dims, a->memory);
  if (a->buffer && (a->buffer->storage = tk_storage_take(a->buffer->bytes))) return NULL;
  return refuse_new(&a->buffer, a->shape_element_type);
}

static Error *copy_out(Buffer *buffer, void *to, int64_t offset, int64_t bytes) {
  Storage *storage;
  if (offset < 0 || bytes < 0 || offset + bytes > buffer->bytes) return tk_pjrt_error(INVALID_ARGUMENT, "out of range");
  Error *error = hold(buffer, &storage);
  if (error) return error;
  tk_queue_note_need();
  for (tk_pjrt_lock(); storage->writer;) tk_pjrt_wait(false);
  tk_pjrt_unlock();
  if (!(error = storage->failure)) memcpy(to, (char *)storage->data + offset, (size_t)bytes);
  return tk_storage_drop(storage), error;
}

static Error *duplicate(Buffer *buffer, Memory *memory, Buffer **copy) {
  *copy = tk_pjrt_buffer(buffer->type, buffer->rank, buffer->shape, memory);
  if (!*copy || !((*copy)->storage = tk_storage_take(buffer->bytes))) return refuse_new(copy, buffer->type);
  Error *error = copy_out(buffer, (*copy)->storage->data, 0, buffer->bytes);
  if (error) tk_pjrt_drop(*copy);
  return error;
}

PJRT(69, Buffer_CopyToDevice, Buffer *buffer; void *dst_device; Buffer *dst_buffer;) {
  return duplicate(a->buffer, NULL, &a->dst_buffer);
}

PJRT(92, Buffer_CopyToMemory, Buffer *buffer; Memory *dst_memory; Buffer *dst_buffer;) {
  return duplicate(a->buffer, a->dst_memory, &a->dst_buffer);
}

PJRT(70, Buffer_ToHostBuffer, Buffer *src; pjrt_Buffer_MemoryLayout *host_layout; void *dst; size_t dst_size;
     Event *event;) {
  if (!is_row_major(a->host_layout)) return refuse_layout();
  a->event = tk_event_ready(NULL);
  if (!a->dst) return a->dst_size = (size_t)a->src->bytes, NULL;
  if (a->dst_size < (size_t)a->src->bytes) return tk_pjrt_error(INVALID_ARGUMENT, "the host's buffer is too small");
  return copy_out(a->src, a->dst, 0, a->src->bytes);
}

PJRT(100, Buffer_CopyRawToHost, Buffer *buffer; void *dst; int64_t offset; int64_t transfer_size; Event *event;) {
  return a->event = tk_event_ready(NULL), copy_out(a->buffer, a->dst, a->offset, a->transfer_size);
}

/* The memory goes when the buffer is deleted and the last loan is back. */
static void change(Buffer *buffer, bool deletes, int loans) {
  Storage *spent = NULL;
  tk_pjrt_lock();
  buffer->is_deleted |= deletes, buffer->lent += loans;
  if (buffer->is_deleted && !buffer->lent) spent = buffer->storage, buffer->storage = NULL;
  tk_pjrt_unlock();
  tk_storage_drop(spent);
}

PJRT(74, Buffer_IncreaseExternalReferenceCount, Buffer *buffer;) {
  tk_pjrt_lock();
  bool is_there = !a->buffer->is_deleted;
  a->buffer->lent += is_there;
  tk_pjrt_unlock();
  return is_there ? NULL : hold(a->buffer, &(Storage *){0});
}

static Error *locate(Buffer *buffer, void **data) {
  Storage *storage;
  Error *error = hold(buffer, &storage);
  if (!error) *data = storage->data, tk_storage_drop(storage);
  return error;
}

PJRT(58, Buffer_Destroy, Buffer *buffer;) { return tk_pjrt_drop(a->buffer), NULL; }
PJRT(59, Buffer_ElementType, Buffer *buffer; int type;) { return a->type = a->buffer->type, NULL; }

PJRT(60, Buffer_Dimensions, Buffer *buffer; const int64_t *dims; size_t num_dims;) {
  return a->dims = a->buffer->shape, a->num_dims = a->buffer->rank, NULL;
}

PJRT(61, Buffer_UnpaddedDimensions, Buffer *buffer; const int64_t *unpadded_dims; size_t num_dims;) {
  return Buffer_Dimensions((void *)a);
}

PJRT(62, Buffer_DynamicDimensionIndices, Buffer *buffer; void *dynamic_dim_indices; size_t num_dynamic_dims;) {
  return a->num_dynamic_dims = 0, NULL;
}

PJRT(64, Buffer_OnDeviceSizeInBytes, Buffer *buffer; size_t on_device_size_in_bytes;) {
  return a->on_device_size_in_bytes = (size_t)a->buffer->bytes, NULL;
}

PJRT(65, Buffer_Device, Buffer *buffer; void *device;) { return a->device = tk_pjrt_device, NULL; }
PJRT(66, Buffer_Memory, Buffer *buffer; Memory *memory;) { return a->memory = a->buffer->memory, NULL; }
PJRT(67, Buffer_Delete, Buffer *buffer;) { return change(a->buffer, true, 0), NULL; }
PJRT(68, Buffer_IsDeleted, Buffer *buffer; bool is_deleted;) { return a->is_deleted = a->buffer->is_deleted, NULL; }
PJRT(71, Buffer_IsOnCpu, Buffer *buffer; bool is_on_cpu;) { return a->is_on_cpu = true, NULL; }

PJRT(72, Buffer_ReadyEvent, Buffer *buffer; Event *event;) {
  tk_queue_note_need();
  return a->event = tk_event_of(a->buffer), NULL;
}

PJRT(73, Buffer_UnsafePointer, Buffer *buffer; void *buffer_pointer;) { return locate(a->buffer, &a->buffer_pointer); }
PJRT(75, Buffer_DecreaseExternalReferenceCount, Buffer *buffer;) { return change(a->buffer, false, -1), NULL; }

PJRT(76, Buffer_OpaqueDeviceMemoryDataPointer, Buffer *buffer; void *device_memory_ptr;) {
  return locate(a->buffer, &a->device_memory_ptr);
}

PJRT(LAYOUTS, Layouts_MemoryLayout_Destroy) { return NULL; }

PJRT(LAYOUTS + 1, Layouts_MemoryLayout_Serialize, void *layout; char *serialized_bytes; size_t serialized_bytes_size;
     void *serialized_layout; void (*serialized_layout_deleter)(void *);) {
  size_t rank = (size_t)a->layout - (size_t)tk_pjrt_layout(0);
  char *text = a->serialized_layout = malloc(21 * rank + 3), *end = text;
  if (!text) return &tk_pjrt_no_memory;
  for (*end++ = '{'; rank--;) end += sprintf(end, rank ? "%zu," : "%zu", rank);
  strcpy(end, "}");
  return a->serialized_layout_deleter = free, GIVE_TEXT(serialized_bytes, text);
}

PJRT(LAYOUTS + 2, Layouts_PJRT_Client_GetDefaultLayout, void *client; int type; const int64_t *dims; size_t num_dims;
     void *layout;) {
  return a->layout = tk_pjrt_layout(a->num_dims), NULL;
}

PJRT(LAYOUTS + 3, Layouts_PJRT_Buffer_MemoryLayout, Buffer *buffer; void *layout;) {
  return a->layout = tk_pjrt_layout(a->buffer->rank), NULL;
}
