#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

#include "system.h"

/* ---- Processors and memory ---- */

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Reads up to two numbers, and returns how many there were. "max" is not a number. */
static int read_numbers(const char *directory, const char *name, long long numbers[2]) {
  char path[2 * PATH_MAX + 64];
  snprintf(path, sizeof path, "%s/%s", directory, name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%lld %lld", &numbers[0], &numbers[1]);
  fclose(file);
  return count < 0 ? 0 : count;
}

static int64_t processor_limit(const char *directory) {
  long long quota[2], period[2];
  if (read_numbers(directory, "cpu.max", quota) == 2)
    period[0] = quota[1];
  else if (!read_numbers(directory, "cpu.cfs_quota_us", quota) ||
           !read_numbers(directory, "cpu.cfs_period_us", period))
    return INT64_MAX;
  return quota[0] > 0 && period[0] > 0 ? (quota[0] - 1) / period[0] + 1 : INT64_MAX;
}

static int64_t memory_limit(const char *directory) {
  long long bytes[2];
  bool found = read_numbers(directory, "memory.max", bytes) ||
               read_numbers(directory, "memory.limit_in_bytes", bytes);
  return found && bytes[0] > 0 ? bytes[0] : INT64_MAX;
}

static bool lists(char *commas, const char *wanted) {
  for (char *item; (item = strsep(&commas, ","));)
    if (!strcmp(item, wanted)) return true;
  return false;
}

/* Each line of /proc/self/cgroup is `number:controllers:path`; version 2 names no controllers. A
 * container may see only the end of its path, mounted as the top, which the walk also reaches. */
static int64_t cgroup_limit(const char *root, const char *controller,
                            int64_t (*limit_of)(const char *directory)) {
  char line[PATH_MAX], directory[2 * PATH_MAX];
  int64_t limit = INT64_MAX;
  snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE *groups = fopen(line, "re");
  if (!groups) return limit;
  while (fgets(line, sizeof line, groups)) {
    char *path = line;
    path[strcspn(path, "\n")] = 0;
    strsep(&path, ":");
    char *controllers = strsep(&path, ":");
    if (!path) continue;
    const char *mount = *controllers ? controller : "";
    if (*controllers && !lists(controllers, controller)) continue;
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
      *end = 0;
      snprintf(directory, sizeof directory, "%s/sys/fs/cgroup/%s%s", root, mount, path);
      limit = least(limit, limit_of(directory));
    }
  }
  fclose(groups);
  return limit;
}

int64_t tk_cgroup_processors(const char *root) { return cgroup_limit(root, "cpu", processor_limit); }

int64_t tk_cgroup_memory(const char *root) { return cgroup_limit(root, "memory", memory_limit); }

int64_t tk_usable_processors(void) {
  cpu_set_t allowed[8]; /* Linux supports up to 8,192 processors. */
  int64_t count = sched_getaffinity(0, sizeof allowed, allowed)
                      ? sysconf(_SC_NPROCESSORS_ONLN)
                      : CPU_COUNT_S(sizeof allowed, allowed);
  return count < 1 ? 1 : least(count, tk_cgroup_processors(""));
}

int64_t tk_usable_memory(void) {
  struct sysinfo system;
  if (sysinfo(&system)) return INT64_MAX;
  return least((int64_t)system.totalram * system.mem_unit, tk_cgroup_memory("")) +
         (int64_t)system.totalswap * system.mem_unit;
}

/* The sum of two fields that count kilobytes, in bytes, or -1 if the first is missing. */
static int64_t sum_of_fields(const char *path, const char *first, const char *second) {
  FILE *file = fopen(path, "re");
  if (!file) return -1;
  char line[256];
  long long kilobytes[2] = {-1, 0};
  while (fgets(line, sizeof line, file)) {
    if (!strncmp(line, first, strlen(first))) sscanf(line + strlen(first), "%lld", &kilobytes[0]);
    if (!strncmp(line, second, strlen(second))) sscanf(line + strlen(second), "%lld", &kilobytes[1]);
  }
  fclose(file);
  return kilobytes[0] < 0 ? -1 : (kilobytes[0] + kilobytes[1]) * 1024;
}

int64_t tk_fillable_memory(int64_t *filled) {
  int64_t own = sum_of_fields("/proc/self/status", "RssAnon:", "VmSwap:");
  int64_t available = sum_of_fields("/proc/meminfo", "MemAvailable:", "SwapFree:");
  *filled = own < 0 ? 0 : own;
  return own < 0 || available < 0 ? INT64_MAX : own + available;
}

void tk_prefer_huge_pages(void *memory, size_t bytes) { madvise(memory, bytes, MADV_HUGEPAGE); }

/* ---- Files ---- */

/* An exported library must link with any glibc, and `fstat` is a symbol only from 2.33. */
static bool describe(int file, struct stat *status) { return !syscall(SYS_fstat, file, status); }

size_t tk_file_bytes(int file) {
  struct stat status;
  return describe(file, &status) && S_ISREG(status.st_mode) ? (size_t)status.st_size : 0;
}

int tk_file_in_memory(const void *data, size_t bytes) {
  int file = memfd_create("tensorkiln", MFD_CLOEXEC);
  for (size_t done = 0; file >= 0 && done < bytes;) {
    ssize_t written = write(file, (const char *)data + done, bytes - done);
    if (written < 0 && errno != EINTR) return close(file), -1;
    if (written > 0) done += (size_t)written;
  }
  return file;
}

/* `dlopen` knows a library by its path, and descriptor numbers get reused. Spelling the inode
 * number into the path, as "./" for a one and "/" for a zero, makes it unique among loaded
 * libraries, so the descriptor can be closed and a process may load any number of programs. */
static void spell_path(char *path, int file, uint64_t inode) {
  path = stpcpy(path, "/proc/self/fd/");
  for (; inode; inode >>= 1) path = stpcpy(path, inode & 1 ? "./" : "/");
  sprintf(path, "%d", file);
}

const char *tk_library_map(void **handle, const void *code, size_t bytes) {
  int file = tk_file_in_memory(code, bytes);
  if (file < 0) return strerror(errno);
  const char *problem = NULL;
  struct stat status;
  if (!describe(file, &status)) {
    problem = strerror(errno);
  } else {
    char path[192];
    spell_path(path, file, status.st_ino);
    if (!(*handle = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
      problem = dlerror();
      if (!strncmp(problem, path, strlen(path))) problem += strlen(path) + strlen(": ");
    }
  }
  close(file);
  return problem;
}

/* ---- Threads ---- */

void tk_sleep_on(_Atomic uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, 1, NULL, NULL, 0); }

void tk_wake(_Atomic uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0); }

void tk_name_thread(const char *name) { pthread_setname_np(pthread_self(), name); }

bool tk_is_main_thread(void) { return syscall(SYS_gettid) == getpid(); }

int64_t tk_nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

int64_t tk_rough_milliseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}
