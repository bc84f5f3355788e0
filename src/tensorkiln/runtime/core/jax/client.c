/* PJRT's table of functions, and its client, device and memories. */
#include "../python/shared.h"

#include "pjrt.h"
#include "programs.h"

void *tk_pjrt_slots[ALL_SLOTS];

static char client, version[128];
static int64_t stablehlo_version[3];
void *const tk_pjrt_device = &client; /* It is its own description too. */

/* XLA keeps one thing with each memory, under one key. */
static void *get_user_data(Memory *memory, const void *key) { return key == memory->key ? memory->user_data : NULL; }
static void set_user_data(Memory *memory, const void *key, void *data) { memory->key = key, memory->user_data = data; }

static const struct {
  PJRT_HEADER;
  size_t instance_size;
  void *get, *set;
} METHODS = {sizeof METHODS, NULL, sizeof(void *), get_user_data, set_user_data};

Memory tk_pjrt_memories[] = {{&METHODS, "device", 0}, {&METHODS, "pinned_host", 1}, {&METHODS, "unpinned_host", 2}};
static Memory *const MEMORIES[] = {tk_pjrt_memories, tk_pjrt_memories + 1, tk_pjrt_memories + 2};

PJRT(3, Plugin_Initialize) { return tk_pjrt_watch_forks(), NULL; }

/* With jaxlib's own version, programs are not rewritten for an older one. */
PJRT(4, Plugin_Attributes, const pjrt_NamedValue *attributes; size_t num_attributes;) {
  static const char NAME[] = "stablehlo_current_version";
  static const pjrt_NamedValue VERSION = {sizeof VERSION, NULL, NAME, sizeof NAME - 1, 2, {stablehlo_version}, 3};
  return a->attributes = &VERSION, a->num_attributes = 1, NULL;
}

PJRT(10, Client_Create, void *create_options; size_t num_options; void *kv_get_callback; void *kv_get_user_arg;
     void *kv_put_callback; void *kv_put_user_arg; void *client;) {
  return a->client = &client, NULL;
}

static Error *look_up(int id, void **device) {
  return *device = tk_pjrt_device, id ? tk_pjrt_error(INVALID_ARGUMENT, "tensorkiln has one device") : NULL;
}

PJRT(11, Client_Destroy) { return NULL; }
/* JAX's lowering rules, donation, DLPack and callbacks all go by this name. */
PJRT(12, Client_PlatformName, void *client; const char *platform_name; size_t platform_name_size;) {
  return GIVE_TEXT(platform_name, "cpu");
}

PJRT(13, Client_ProcessIndex, void *client; int process_index;) { return a->process_index = 0, NULL; }

PJRT(14, Client_PlatformVersion, void *client; const char *platform_version; size_t platform_version_size;) {
  return GIVE_TEXT(platform_version, version);
}

PJRT(15, Client_Devices, void *client; void *const *devices; size_t num_devices;) {
  return a->devices = &tk_pjrt_device, a->num_devices = 1, NULL;
}

PJRT(16, Client_AddressableDevices, void *client; void *addressable_devices; size_t num_addressable_devices;) {
  return Client_Devices((void *)a);
}

PJRT(17, Client_LookupDevice, void *client; int id; void *device;) { return look_up(a->id, &a->device); }

PJRT(18, Client_LookupAddressableDevice, void *client; int local_hardware_id; void *addressable_device;) {
  return Client_LookupDevice((void *)a);
}

PJRT(19, Client_AddressableMemories, void *client; Memory *const *addressable_memories;
     size_t num_addressable_memories;) {
  return a->addressable_memories = MEMORIES, a->num_addressable_memories = 3, NULL;
}

PJRT(21, Client_DefaultDeviceAssignment, void *client; int num_replicas; int num_partitions;
     size_t default_assignment_size; int *default_assignment;) {
  return *a->default_assignment = 0, look_up(a->num_replicas * a->num_partitions - 1, &(void *){0});
}

PJRT(23, DeviceDescription_Id, void *device_description; int id;) { return a->id = 0, NULL; }

PJRT(24, DeviceDescription_ProcessIndex, void *device_description; int process_index;) {
  return a->process_index = 0, NULL;
}

PJRT(25, DeviceDescription_Attributes, void *device_description; size_t num_attributes;) {
  return a->num_attributes = 0, NULL;
}

PJRT(26, DeviceDescription_Kind, void *device_description; const char *device_kind; size_t device_kind_size;) {
  return GIVE_TEXT(device_kind, "cpu");
}

PJRT(27, DeviceDescription_DebugString, void *device_description; const char *debug_string; size_t debug_string_size;) {
  return GIVE_TEXT(debug_string, "tensorkiln:0");
}

PJRT(28, DeviceDescription_ToString, void *device_description; const char *to_string; size_t to_string_size;) {
  return GIVE_TEXT(to_string, "TensorkilnDevice(id=0)");
}

PJRT(29, Device_GetDescription, void *device; void *device_description;) {
  return a->device_description = a->device, NULL;
}

PJRT(30, Device_IsAddressable, void *device; bool is_addressable;) { return a->is_addressable = true, NULL; }
PJRT(31, Device_LocalHardwareId, void *device; int local_hardware_id;) { return a->local_hardware_id = 0, NULL; }

PJRT(32, Device_AddressableMemories, void *device; void *memories; size_t num_memories;) {
  return Client_AddressableMemories((void *)a);
}

PJRT(33, Device_DefaultMemory, void *device; Memory *memory;) { return a->memory = tk_pjrt_memories, NULL; }

PJRT(128, Device_GetAttributes, void *device; void *attributes; size_t num_attributes; void *device_attributes;
     void (*attributes_deleter)(void *);) {
  return a->attributes = a->device_attributes = NULL, a->num_attributes = 0, a->attributes_deleter = tk_pjrt_keep, NULL;
}

PJRT(35, Memory_Id, Memory *memory; int id;) { return a->id = a->memory->id, NULL; }
PJRT(36, Memory_Kind, Memory *memory; const char *kind; size_t kind_size;) { return GIVE_TEXT(kind, a->memory->kind); }

PJRT(37, Memory_DebugString, Memory *memory; const char *debug_string; size_t debug_string_size;) {
  return Memory_Kind((void *)a);
}

PJRT(38, Memory_ToString, Memory *memory; const char *to_string; size_t to_string_size;) {
  return Memory_Kind((void *)a);
}

PJRT(39, Memory_AddressableByDevices, Memory *memory; void *devices; size_t num_devices;) {
  return Client_Devices((void *)a);
}

PJRT(97, Memory_Kind_Id, Memory *memory; int kind_id;) { return a->kind_id = a->memory->id, NULL; }

static Error *unimplemented(void *a) {
  return tk_pjrt_error(UNIMPLEMENTED, "tensorkiln's JAX back end cannot do this");
}

typedef struct { size_t struct_size; int type; void *next; } Extension;

static struct { Extension base; void *slots[ALL_SLOTS - FOREIGN]; } foreign = {{sizeof foreign, 5}};
static struct { Extension base; void *slots[FOREIGN - LAYOUTS]; } layouts = {{sizeof layouts, 4, &foreign}};
static struct {
  PJRT_HEADER;
  struct { PJRT_HEADER; int major, minor; } version;
  void *slots[PJRT_SLOTS];
} api = {sizeof api, &layouts, {sizeof api.version, NULL, 0, 115}};

static PyObject *open_plugin(PyObject *module, PyObject *args) {
  PyObject *compile, *describe;
  const char *text;
  int64_t *parts = stablehlo_version;
  if (!PyArg_ParseTuple(args, "OOs(lll)", &compile, &describe, &text, parts, parts + 1, parts + 2)) return NULL;
  snprintf(version, sizeof version, "%s", text);
  tk_pjrt_use_python(compile, describe);
  for (int slot = 0; slot < ALL_SLOTS; slot++)
    if (!tk_pjrt_slots[slot]) tk_pjrt_slots[slot] = unimplemented;
  memcpy(api.slots, tk_pjrt_slots, sizeof api.slots);
  memcpy(layouts.slots, tk_pjrt_slots + LAYOUTS, sizeof layouts.slots);
  memcpy(foreign.slots, tk_pjrt_slots + FOREIGN, sizeof foreign.slots);
  return PyCapsule_New(&api, "pjrt_c_api", NULL);
}

PyMethodDef PLUGIN_FUNCTIONS[] = {METHOD("open_plugin", open_plugin, METH_VARARGS), {0}};
