/* Calls handlers of XLA's foreign function interface. The structures have its layouts, from version 0.3 to 0.6. */
#ifndef TENSORKILN_FFI_H
#define TENSORKILN_FFI_H

#include <stddef.h>
#include <stdint.h>

#define FFI_HEADER size_t struct_size; void *extension_start

enum { FFI_ARRAY = 1, FFI_DICTIONARY, FFI_SCALAR, FFI_STRING }; /* Kinds of attribute. */
enum { FFI_INSTANTIATE = 0, FFI_EXECUTE = 3 };                  /* Stages. */
enum { FFI_TOKEN = 17 };                                        /* A type of element. */

typedef struct { FFI_HEADER; int dtype; void *data; int64_t rank; int64_t *dims; } ffi_Buffer;
typedef struct { const char *ptr; size_t len; } ffi_ByteSpan;
typedef struct { int dtype; void *value; } ffi_Scalar;
typedef struct { int dtype; size_t size; void *data; } ffi_Array;
typedef struct { FFI_HEADER; int64_t size; int *types; ffi_ByteSpan **names; void **attrs; } ffi_Attrs;

typedef struct {
  const char *target;
  int64_t operands, count;
  ffi_Buffer *arrays; /* The operands and then the results, with no data. */
  ffi_Attrs attributes;
  void *state; /* What the stage FFI_INSTANTIATE made. */
} ffi_site;

/* `buffers` has one for each array but tokens, or is NULL. `user_data` is what the handler gets if it asks for any.
 * Waits for a handler that finishes on another thread. Returns a tk_status. */
int tk_ffi_call(ffi_site *site, void *handler, int stage, void *const *buffers, const void *user_data, int64_t threads);

#endif
