"""What is worth fusing. Whether a fusion is correct is decided elsewhere."""

# Recomputing this many instructions for each consumer is cheaper than a store and a load.
RECOMPUTED_COST = 4
# Work that reads no tensor, such as a mask made of iotas, saves a load as well, so it may cost more.
RECOMPUTED_INDEX_COST = 12
# A scatter's starts and single updates are computed ahead, in vectors, if they cost more than this.
SCATTERED_COST = 8
# A value read in more ways than this is stored, however cheap: it bounds the growth of code.
RECOMPUTED_COPIES = 4
# Reshapes with other movement between them multiply the length of an index, so only this many are chained.
INLINED_RESHAPES = 4
# To show that a read comes before an update, so many of the update's sources are searched.
NEAR_NODES = 64
# Windows that read each element at most this often do without a padded copy.
UNPADDED_READS = 9
# Copying more elements than this on every trip of a loop costs more than a further kernel.
COPIED_ELEMENTS = 1024

# LLVM's instruction selection is superlinear in the length of a block.
STAGE_OPS = 320
STAGE_PARTS = 128  # Of all its concatenations, each of which is one op.
KERNEL_OPS = 900
KERNEL_STAGES = 32
# More streams than this run out of address registers and defeat the prefetchers.
STAGE_STORES = 8

# A concatenation writes its parts from one loop if they are this few, each in runs of this many elements.
STACKED_PARTS = 32
STACKED_RUN = 8

# A row's data is handed from stage to stage through the core's own cache.
ROW_BYTES = 256 * 1024
# Reductions within a row are not split, and longer ones would lose accuracy.
ROW_REDUCTION = 32 * 1024
# A row of a reduction down columns must take whole cache lines, several at a time.
ROW_COLUMNS = 64
# With fewer rows than this, separate kernels would keep more threads busy.
LEAST_ROWS = 8
# Below this many element operations threads do not pay, so any number of rows will do.
SERIAL_WORK = 32 * 1024
# In a loop, unrelated work below this size shares a kernel, to save calls and keep data in registers.
TINY_WORK = 4096

# A block of a matrix product's rows must be this tall to pay for packing the other operand.
CONTRACTION_ROWS = 32
# A product follows other stages on their rows only if it is this narrow, as an attention head is.
FOLLOWING_COLUMNS = 128
