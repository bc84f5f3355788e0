"""The CPU schedules' constants. None depends on the compiling machine."""

from tensorkiln.base.families import CPUS

# A launch costs about a microsecond, so less work than this runs on the calling thread.
PARALLEL_CYCLES = 8_000
# Weights are narrowed because they do not fit the cache, so a vector of their words takes this long to come.
STREAMED_WORD_CYCLES = 8
# Tasks are this small, to balance well, unless that would make more than MOST_TASKS.
TASK_CYCLES = 2_000
MOST_TASKS = 512
# Where sizes are open, inner axes of known length with so few points and cycles stay whole in each task.
UNCUT_POINTS = 4096
UNCUT_CYCLES = 32_000
# A piece of a map joins the tasks of the largest, if it has less than this part of its points, and either is
# so thin across the axes that they do not share, or has so few ops in all.
BORDER_SHARE = 1 / 4
BORDER_THICKNESS = 2
BORDER_OPS = 32 * 1024
# With fewer tasks than this, a reduction is split along what it reduces.
FEW_TASKS = 8

# A block of rows and its temporaries should stay in L1 from one stage to the next.
ROW_BLOCK_BYTES = 8 * 1024
# Temporaries with rows this short may be held with those side by side.
SHORT_ROW = 12

# Independent chains that hide the latency of an addition.
ACCUMULATORS = 4
# Longer runs of additions into one lane are split, which keeps long sums accurate.
LONGEST_CHAIN = 512
# A product does the same if its sum may have more terms than this, and adds only so many chunks in f32.
LONG_PRODUCT_TERMS = 16 * 1024
SUMMED_CHUNKS = 128
# Reductions along rows up to this long may combine the lanes of several outputs together.
JOINED_LENGTH = 512
# Down columns this far apart, so many rows are streamed together, with the totals of so many columns in L1.
STREAMED_DISTANCE_BYTES = 1024
STREAMED_ROWS = 8
STREAMED_COLUMNS = 1024
# Loops of so few trips in all (a 3x3 window, say) are unrolled.
UNROLLED_TRIPS = 9
UNROLLED_OPS = 128

# A loop must be this long for a mask to shorten it, since it then loses its fixed length.
NARROWED_LENGTH = 16

# A body this long outruns the CPU's look-ahead, so two vectors go through it together, if there are
# enough points to pay for the longer compile.
PAIRED_OPS = 20
PAIRED_POINTS = 24 * 1024

# The most that a caller's unroll factor widens a vector: more would only spill.
MOST_UNROLLED_VECTORS = 8

# Records this short are read and written as whole vectors, and shuffled, on any target.
SHORT_RECORD = 4
# So are wider ones if a vector holds one, and if there are so many, which pays for the longer code.
WIDEST_RECORD = 16
MANY_RECORDS = 64
# Their ops are repeated for each field, up to this many. A short sum counts once for each of its terms.
RECORD_OPS = 512
# A product with so few multiply-adds in a row is a map.
SLIGHT_ROW = 48

# Threads share a line this long of a sort or a scan, unless there are more lines than this.
LONG_SORT_LENGTH = 16 * 1024
LONG_SCAN_LENGTH = 64 * 1024
DIVIDED_LINES = 32
# Such a scan is totalled in blocks of this length, however many threads there are.
SCAN_BLOCK = 2048
# The keys and positions of a line this long would crowd the cache, so even one thread sorts it in buckets.
CACHED_SORT_LENGTH = 32 * 1024
BUCKET_LENGTH = 4096

# A block of the right operand of a product stays in L2 while the left one streams past.
PACKED_BLOCK_BYTES = 192 * 1024
# The sum is cut where one strip of that block would grow past this.
PACKED_STRIP_BYTES = 384 * 1024
# Rows that lie far apart share few cache sets, so less of them survives in L2 after a prefetch.
SCATTERED_STRIP_BYTES = 64 * 1024
# An operand this large lies beyond L2. Beside AVX-512's L2, its strips are half as long, and blocks wider.
FAR_BYTES = 1 << 20
# Where each term of the left operand's tile lies in its own cache line, fewer of them stay in L1.
SPREAD_STRIP_BYTES = 32 * 1024
# A block has at most this many rows and columns. Tall blocks spread the cost of packing.
BLOCK_ROWS = 528  # 512, in whole tiles.
BLOCK_COLUMNS = 512
# With so few rows, the right operand is not read often enough to pay for packing it.
UNPACKED_ROWS = CPUS.unpacked_rows
# The sum over a large one is then cut into so few terms at a time, at least and at most.
LEAST_UNPACKED_TERMS = 16
MOST_UNPACKED_TERMS = 64
# Rows that together span a power of two up to this long fit in L2, however its sets fall.
SAME_SETS_BYTES = 128 * 1024
# With so few rows, it is cheaper to transpose the left operand and the result than a larger right one.
TRANSPOSED_ROWS = 64
# A right operand this large is likely to come from beyond L2, so its next block is prefetched.
PREFETCHED_BYTES = 256 * 1024
# So is a left operand, if it meets no more strips of columns than this.
STREAMED_STRIPS = 4
# With so many bands of rows for each cache line of a strip's width, they share out that prefetching.
PREFETCHING_BANDS = 8
# A scatter into so large a buffer looks ahead by this many updates.
PREFETCHED_UPDATES = 12
# Tasks may each own a part of that buffer. Its updates are first sorted by owner, so many at a time.
SORTED_UPDATES = 1024
# That always pays if windows are this wide. For narrower ones it takes so many threads, and so many updates.
OWNED_WINDOW = 16
OWNING_THREADS = 4
MANY_UPDATES = 64 * 1024
# A small buffer has up to so many copies instead, if they add no more than this part to the work.
SCATTER_COPIES = 64
COPYING_SHARE = 1 / 32
# With few columns, a vector holds several terms, if there are enough to pay for adding those up.
SIDE_BY_SIDE_TERMS = 16
# A very short sum is unrolled, up to this many multiply-adds.
UNROLLED_TILE_OPS = 64
# So is a group of words.
UNROLLED_WORD_OPS = 64
# Where the number of rows is open and the right operand is narrow, so few rows have code of their own.
FEW_ROWS = 2
# A product is cut into at least this many tasks if it can be, so that threads finish together.
PRODUCT_TASKS = 16
# With more threads, its blocks shrink at run time until each has about this many.
TASKS_FOR_A_THREAD = 4
# Then tasks may take one chunk of the sum each, if there are so many, so long, whose results fit in this.
LEAST_PARTS = 3
LEAST_PART_TERMS = 48
PARTS_BYTES = 16 << 20
# A tile that leaves fewer registers than this free is a function of its own, unless its sum is shorter.
SPARE_REGISTERS = 12
APART_TERMS = 24

# Attention takes so many keys at a time, whose scores stay in L1. It is a whole number of every tile's rows.
STREAMED_KEYS = 96
# So few queries would leave most lanes idle. So many heads that share their keys then share a task.
FEW_QUERIES = 6
SHARING_HEADS = 8
