"""The GPU schedules' constants. They come from the vendors' figures, not from timings."""

# Eight warps: small enough to pack a multiprocessor well, large enough to hide a block's start.
BLOCK_THREADS = 256
# The multiprocessors of a large GPU, and the threads that keep its memory system busy.
MULTIPROCESSORS = 132
BUSY_THREADS = MULTIPROCESSORS * 1024
# For cost models: the instructions that a multiprocessor starts in a cycle, the bytes that the whole GPU
# moves in one, the wait for memory, and the gap between two launches.
THREADS_PER_CYCLE = 128
BYTES_PER_CYCLE = 2048
MEMORY_CYCLES = 600
LAUNCH_CYCLES = 5000

# The unit in which memory reaches a multiprocessor.
CACHE_LINE_BYTES = 128
# A thread's lanes hold at most this much of one value, which bounds its registers.
LANE_BYTES = 32
# Lanes and unrolling repeat a body. Past this many instructions it is bound by arithmetic anyway.
REPEATED_OPS = 640
# A thread reads this many vectors before it uses any, so that their latencies overlap.
MAP_BATCH = 2
REDUCE_BATCH = 4
# Loops of so few trips in all (a 3x3 window, say) are unrolled.
UNROLLED_TRIPS = 9

# A transposed tile's side is a cache line of f32. Narrower axes than the least waste most of a tile.
TRANSPOSE_TILE = 32
TRANSPOSE_THREADS = 128
LEAST_TRANSPOSED = 8

# A thread takes about this many vectors of a reduction: enough to pay for combining the threads.
THREAD_ITEMS = 8
# Longer runs of additions by one thread are split, which keeps long sums accurate.
LONGEST_CHAIN = 512
# A thread's results take at most this much, so that it can still read bytes in vectors.
STATE_BYTES = 128
# Shorter reductions and scans with an unusual combiner stay on one thread.
LEAST_REGROUPED = 64
# What a reduction may borrow of shared memory, and what is left for a block's rows.
REDUCE_SHARED_BYTES = 16 * 1024
ROW_SHARED_BYTES = 32 * 1024
# What a resident loop may keep there of its buffers.
RESIDENT_SHARED_BYTES = 40 * 1024
# A thread takes about this many elements of a row.
ROW_ELEMENTS = 16
# With few rows, a stage with more work than this in each is worth a launch of its own.
ROW_WORK = 32 * 1024

# A product's block is a square of threads, which sums so many terms between barriers.
PRODUCT_SIDE = 16
PRODUCT_DEPTH = 16
# A thread keeps at most 8x8 sums of f32, which with its operands take about 128 registers.
PRODUCT_THREAD_BYTES = 32
# So many multiply-adds are unrolled, among which the reads of the next ones hide. More spill on gfx11.
PRODUCT_OPS = 512
# Thinner or smaller products reuse too little to pay for tiles, and run as reductions.
LEAST_PRODUCT_SIDE = 4
LEAST_PRODUCT_WORK = 16 * 1024
# So few rows are bound by reading a weight of codes. At most so many of those share a word.
FEW_ROWS = 4
MOST_FIELDS = 8
# A sum whose length is known only at run time is tiled as if it took this many steps.
UNKNOWN_PRODUCT_STEPS = 64

# Tiles for tensor cores: height, width, warps down and across, and slots. A warp group has 64 whole rows.
WARP_TILES = ((128, 128, (2, 2), 3), (128, 64, (2, 2), 4), (64, 128, (2, 2), 4), (64, 64, (2, 2), 4))
GROUP_TILES = (
    (128, 256, (8, 1), 4),
    (128, 128, (8, 1), 5),
    (128, 128, (8, 1), 3),
    (64, 128, (4, 1), 4),
    (128, 64, (8, 1), 4),
    (64, 64, (4, 1), 5),
)
# AMD's, by the size of a wave. With one slot, two blocks fit a multiprocessor and fill each other's waits.
WAVE_TILES = {
    size: tuple((*x, slots) for x in (largest, *smaller) for slots in (1, 2))
    for size, largest, *smaller in (
        (64, (128, 128, (2, 2)), (128, 64, (2, 2)), (64, 128, (2, 2)), (64, 64, (2, 2))),
        (32, (128, 128, (4, 2)), (128, 64, (4, 2)), (64, 128, (2, 4)), (64, 64, (2, 2))),
    )
}
AMD_SHARED_BYTES = 64 * 1024
# For their cost model, for each multiprocessor: its shared memory; the sums that it takes a step further in a
# cycle; the bytes that it copies, and the results that it finishes, in one; and a step's least overhead.
MULTIPROCESSOR_SHARED_BYTES = 227 * 1024
WARP_SUMS_PER_CYCLE = 18
GROUP_SUMS_PER_CYCLE = 30
COPIED_BYTES_PER_CYCLE = 40
FINISHED_PER_CYCLE = 8
STEP_CYCLES = 100
# An operand that must pass through registers is read so many items at a time.
STAGED_ITEMS = 8
# An operand of bytes that lies across the sum is transposed ahead if so many rows or columns read it.
TRANSPOSED_BYTE_READERS = 512
# Blocks take tiles in bands of this many rows of them, which then share operands in the cache.
BAND_TILES = 8

# Attention with so few rows for its keys takes low tiles. Blocks that share keys each take at least so many.
FEW_QUERIES = 16
SHARED_KEYS = 256
# A tile has at most so many columns.
ATTENDED_COLUMNS = 128

# A block sorts this many elements in shared memory, or several short lines that make up the least.
SORT_TILE = 2048
LEAST_SORT_TILE = 512
SORT_SHARED_BYTES = 32 * 1024

# A part of a long scan is this many steps of a warp, or of a lone thread.
SCAN_WARP_STEPS = 8
SCAN_THREAD_STEPS = 128

# So few updates are applied one after another sooner than they could be sorted.
SERIAL_UPDATES = 32
