/* What the runtime needs of the operating system beyond POSIX. `linux.c` has all of it. */
#ifndef TENSORKILN_SYSTEM_H
#define TENSORKILN_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The tightest limit of this process's control group and its ancestors, or INT64_MAX. `root` goes
 * before the paths under /proc and /sys, and is "" except in tests. */
int64_t tk_cgroup_processors(const char *root);
int64_t tk_cgroup_memory(const char *root);

/* By the affinity mask and the control group. */
int64_t tk_usable_processors(void);
/* In bytes, swap included. */
int64_t tk_usable_memory(void);
/* The most memory that this process could fill now, given what the others use; and, in `filled`, how
 * much of that it has filled already. INT64_MAX if the system does not say. */
int64_t tk_fillable_memory(int64_t *filled);

void tk_prefer_huge_pages(void *memory, size_t bytes);

/* Zero unless it is a regular file. */
size_t tk_file_bytes(int file);
/* A descriptor of a nameless file with these contents, or -1. */
int tk_file_in_memory(const void *data, size_t bytes);
/* As `dlopen`, from memory. Returns NULL, or the reason for failure, which the caller should copy at once. */
const char *tk_library_map(void **handle, const void *code, size_t bytes);

/* Sleeps while the word is 1, or returns early. */
void tk_sleep_on(_Atomic uint32_t *word);
void tk_wake(_Atomic uint32_t *word);
void tk_name_thread(const char *name);
bool tk_is_main_thread(void);
int64_t tk_nanoseconds(void);
/* From a clock that is quick to read, and only roughly right. */
int64_t tk_rough_milliseconds(void);

#endif
