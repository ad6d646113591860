/* Runs a kernel that ptx.py has translated. The translation defines REGISTERS, SHARED_BYTES and resume(). */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef float f32;
typedef double f64;

typedef union {
    u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64; f32 f32; f64 f64; _Float16 f16;
} Register;

enum { FINE, MISALIGNED, OUT_OF_BOUNDS, DIVERGENT_BARRIER, FINISHED = -1 };
#define MAX_THREADS 1024

static u64 block, block_size, *ranges, range_count, fault, fault_address;
static u8 shared[SHARED_BYTES + 16], sink[16];
static u32 shuffled[MAX_THREADS];
static Register *arguments, registers[MAX_THREADS][REGISTERS];
static int resume(Register *r, u64 thread, int barrier);

static void *fail(u64 kind, u64 address) {
    if (!fault) fault = kind, fault_address = address;
    return sink;
}

/* `ranges` holds the start and end of each allocation, in order. */
static void *in_global(u64 address, u64 size) {
    u64 low = 0, high = range_count;
    while (low < high) {
        u64 middle = (low + high) / 2;
        if (ranges[2 * middle + 1] <= address) low = middle + 1; else high = middle;
    }
    if (low == range_count || address < ranges[2 * low] || address + size > ranges[2 * low + 1])
        return fail(OUT_OF_BOUNDS, address);
    return address % size ? fail(MISALIGNED, address) : (void *)(address - DEVICE_OFFSET);
}

static void *in_shared(u32 address, u64 size) {
    return address + size > SHARED_BYTES ? fail(OUT_OF_BOUNDS, address) : shared + address;
}

static u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int place = 0; place < 4; place++) {
        u32 selector = selectors >> 4 * place;
        u8 byte = (selector & 4 ? high : low) >> 8 * (selector & 3);
        result |= (u32)(selector & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * place;
    }
    return result;
}

/* Each thread runs alone from barrier to barrier, so a missing barrier shows in one order or the other. */
u64 launch(Register *given, u64 blocks, u64 threads, u64 *memory, u64 count, u64 backwards, u64 *where) {
    block_size = threads, arguments = given, ranges = memory, range_count = count, fault = FINE;
    for (u64 turn = 0; turn < blocks && !fault; turn++) {
        block = backwards ? blocks - 1 - turn : turn;
        __builtin_memset(shared, 0xff, sizeof shared);
        __builtin_memset(registers, 0xff, threads * sizeof *registers); /* No launch sees an earlier one's. */
        for (int barrier = 0, reached = 0; barrier != FINISHED && !fault; barrier = reached)
            for (u64 place = 0; place < threads && !fault; place++) {
                u64 thread = backwards ? threads - 1 - place : place;
                int stop = resume(registers[thread], thread, barrier);
                if (place && stop != reached) fail(DIVERGENT_BARRIER, 0);
                reached = stop;
            }
    }
    *where = fault_address;
    return fault;
}
