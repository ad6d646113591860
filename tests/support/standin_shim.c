/* The library that stands in for libcuda. `resolve` hands most functions over to standin.py. */
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = resolve(name);
    if (status) *status = 0;
    return 0;
}

/* The rest is in C because it is next to free in a real driver, and would swamp the host's times in Python. */
typedef unsigned long long u64;
static __thread u64 contexts[64];
static __thread int depth, mode;
u64 current_context(void) { return contexts[depth]; }
int capture_mode(void) { return mode; }
int cuCtxPushCurrent(u64 context) { contexts[++depth] = context; return 0; }
int cuCtxPopCurrent(u64 *context) { *context = contexts[depth--]; return 0; }
int cuCtxGetCurrent(u64 *context) { *context = contexts[depth]; return 0; }
int cuCtxSetCurrent(u64 context) { contexts[depth] = context; return 0; }
int cuDevicePrimaryCtxRelease(int device) { return 0; } /* Called after the interpreter has gone. */
int cuThreadExchangeStreamCaptureMode(int *other) {
    int before = mode;
    mode = *other, *other = before;
    return 0;
}

/* Each context has a table of its allocations' starts and ends. */
struct { u64 *ranges, count; } tables[2];
int tables_are_stale;
void (*refresh_tables)(void);
int cuPointerGetAttribute(int *ordinal, int attribute, u64 address) {
    if (tables_are_stale) refresh_tables();
    for (*ordinal = 0; *ordinal < 2; ++*ordinal) {
        u64 *ranges = tables[*ordinal].ranges, low = 0, high = tables[*ordinal].count;
        while (low < high) {
            u64 middle = (low + high) / 2;
            if (ranges[2 * middle + 1] <= address) low = middle + 1; else high = middle;
        }
        if (low < tables[*ordinal].count && ranges[2 * low] <= address) return 0;
    }
    return 1;
}
