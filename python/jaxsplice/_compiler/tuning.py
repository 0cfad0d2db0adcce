"""Every figure by which the compiler and the partitioner trade one cost against another.

Each comment gives a figure's unit and its reason, and each heading says how its figures were chosen or are checked.
A group is one of those of benchmarks/run.py. To change a figure, run its groups before and after with
benchmarks/compare.py. Facts about a processor are in target.py, and facts about XLA stand beside the code that
follows them.
"""

# ----------------------------------------------------------------------------------------------------------------------
# Partitioning. The sizes were chosen on benchmarks/large_programs.py, and the `fuse` group of benchmarks checks them.

# Elements of a large array. Leaving generated code and coming back takes about as long as a pass over so many.
LARGE_ARRAY = 1 << 15
# Multiplications, from which XLA's library wins at a matrix product whose three sizes are all long.
LARGE_PRODUCT = 1 << 21
# Multiplications, from which a product is XLA's whatever is around it.
HUGE_PRODUCT = 1 << 27
# Seconds on a CPU under XLA: for each equation that runs, each element of its result, and each multiplication of a
# large product. They are rounded from the `jobs` group.
XLA_SECONDS = 5e-8, 13e-11, 10e-12
# The same for generated code. XLA's library is up to a fifth faster at the products, but nothing fuses with it.
FUSED_SECONDS = 5e-9, 6.6e-11, 12e-12
# Trips that are assumed of one of JAX's own rejection samplers.
SAMPLER_TRIPS = 2
# Equations on large arrays, beyond which what fusing gains outweighs XLA's lead at one that crosses an array's rows.
XLA_CROSSING_EQUATIONS = 12
# Points, from which XLA's library wins at an FFT however small the batch is.
LARGE_FFT = 1 << 11
# Elements of an axis that fills XLA's vectors.
XLA_LONG_AXIS = 32
# Elements of a last axis below which XLA wastes most of its lanes.
XLA_NARROW_AXIS = 16
# Equations on batches of small arrays that plain array code may hold and still be left to XLA.
XLA_NARROW_EQUATIONS = 2
# Equations on small arrays that such code may hold, besides one for each equation on large arrays.
XLA_SMALL_EQUATIONS = 32
# Groups of a convolution, up to which XLA's library makes up for multiplying by the zeros between them.
XLA_GROUPS = 4
# Bytes of a constant that the compiler is shown, so that it can fold the elements.
FOLDED_BYTES = 4096
# Bytes of a constant inside an inner function, from which it is passed to generated code and never copied.
UNCOPIED_CONSTANT_BYTES = 1 << 20
# Bytes, from which an operand is updated in place. A smaller one is copied sooner than XLA would set up its own copy.
DONATED_BYTES = 1 << 14
# Bytes of an operand that is copied before an elementwise kernel overwrites it. The runtime stages a larger one.
COPIED_OPERAND_BYTES = 4096
# Bytes of a constant that stays in its module, if generated code reads it and if a buffer program captures it. A larger
# constant is an operand, because a module grows several times over in a serialized executable.
MODULE_CONSTANT_BYTES, CAPTURED_CONSTANT_BYTES = 1 << 16, 1024
# Axes that are tried as the batch of a sharded piece. It bounds the time that the search takes.
SHARDING_TRIALS = 24
# Bytes that a fusion of XLA's moves for each byte of its results. It is taken to read as much as it writes.
XLA_TRAFFIC = 2

# ----------------------------------------------------------------------------------------------------------------------
# What js.enable fuses. Nothing tells how often a function will be called, so those figures are guesses. The `scripts`
# group checks them.

# Calls that are assumed of a loop outside any jit, of a jitted function, and of one whose results fit its operands.
LOOSE_LOOP_CALLS, JITTED_CALLS, STEP_CALLS = 2, 1000, 10_000
# Trips that are assumed of a jitted function's outermost loop, if only the data knows how many it makes.
MAIN_LOOP_TRIPS = 500
# Seconds by which building takes longer than XLA's compiling: to start with, and for each equation.
BUILD_SECONDS, BUILD_SECONDS_PER_EQUATION = 0.3, 2e-4
# Equations in one call, below which XLA makes a few fusions of a function, and little is left to gain.
FEW_EQUATIONS = 24
# The share of a function's time that must be saved.
LEAST_GAIN = 0.1

# ----------------------------------------------------------------------------------------------------------------------
# Lowering. A lazy array's cost is in operations for each element. The `fuse` and `compiler` groups check these.

# The cost of an element that is cheaper to compute again than to store and load.
RECOMPUTED_COST = 3
# The same for a mask or an array of indices, which is worth more when the passes can see how it is computed.
RECOMPUTED_INDEX_COST = 8
# The cost of a division, and of a load whose address or mask depends on data.
DIVISION_COST, GATHER_COST = 4, 4
# The cost of a mathematical function that has a version for vectors, and of one that has none.
VECTOR_MATH_COST, SCALAR_MATH_COST = 12, 40
# The cost of each of the two words that Threefry gives.
THREEFRY_COST = 60
# The cost at which counting stops, since shared operands would make it grow exponentially.
MAX_LAZY_COST = 1000
# The cost of choosing between the parts of a roll, a pad or a patched array.
PART_COST = 2
# The cost of an array that one statement reads in several separate parts, beyond which its code is not repeated.
REPEATED_CODE_COST = 64
# The cost of two arrays that are compared to see if they are equal.
COMPARED_COST = 8
# Operations in a chain, beyond which a lazy array is stored. Evaluating a longer one could exhaust Python's stack.
MAX_LAZY_DEPTH = 60
# The operations that a reshape counts as if it splits or joins axes, since each multiplies the terms of an index.
RESHAPE_DEPTH = 20
# Operations in an array of indices that is never stored, before and after it is simplified.
INDEX_DEPTH, INDEX_NODES = 12, 8
# Elements, from which an update is in place. A smaller array is copied, which is free once both are in registers.
IN_PLACE_SIZE = 16
# Elements that a gather picks among with selects, so that a small array need not leave its registers.
MAX_SELECTED = 8
# Elements, from which a roll or a pad is read in place, because a copy would cost more than choosing among the parts.
LAZY_PARTS = 4096
# Parts of a concatenation that is read in place. Each element evaluates all of them.
MAX_LAZY_PARTS = 3
# The same for coordinates, of which each use evaluates only one.
MAX_COORDINATES = 4
# The share of an array up to which an update or a read of it is small, and that from which an update is large.
SMALL_PART, LARGE_PART = 0.25, 0.5
# Elements, from which an update that cannot be written in place waits as a patch, and the most patches that wait.
PATCHED_SIZE, MAX_PATCHES = 128, 64
# Rows of waiting patches, up to which a few elements of the array are read by a select for each row.
MAX_SELECTED_ROWS = 32
# Products whose sum is one expression, which fuses with its users. The second figure holds if a side is computed,
# because the sum then cannot join those of other blocks.
SHALLOW_DOT, SHALLOW_COMPUTED_DOT = 4, 8
# Parts into which a product of bytes may be cut so that each is exact in float32. Each part adds code.
MAX_EXACT_PARTS = 16
# Filters in a group, from which a convolution is a matrix product. With fewer, copying the windows costs too much.
MIN_FILTERS = 8
# Terms that a sum adds in order. The error grows with their number, so a longer sum is a tree, as XLA's is.
SUM_RUN = 32
# Terms of a sum that is not yet worth cutting into runs.
MAX_UNSPLIT_SUM = 2 * SUM_RUN
# Elements in each part of a long reduction, so that threads can share the parts, and the fewest parts worth making.
REDUCTION_PART, MIN_REDUCTION_PARTS = 4096, 4
# Steps of a factorisation that are unrolled.
UNROLLED_FACTORS = 12
# The same for complex numbers, where there is a LAPACK.
UNROLLED_COMPLEX = 6
# Rows of a real matrix, up to which loops in generated code beat LAPACK at Cholesky, LU and triangular solves.
ROLLED_FACTORS = 64
# Rows of a matrix, up to which LAPACK is called for each of a batch, so that our threads share them. LAPACK has threads
# of its own for a larger one.
SEPARATE_MATRICES = 128
# Elements of a kernel's array for one element of a batch, from which a loop calls the kernel for each of them.
SEPARATE_ROWS = 8
# Operations that LAPACK takes to start, and for each of `rows * columns * min(rows, columns)`.
LAPACK_START, LAPACK_OPERATIONS = 2000, 8
# Elements of the largest unrolled matrix, and rows up to which a pivot is found and swapped with selects, in registers.
SMALL_MATRIX, UNROLLED_PIVOT_ROWS = 4 * UNROLLED_FACTORS**2, 2 * UNROLLED_FACTORS
# Rows of a matrix whose sweep of Jacobi rotations is unrolled.
UNROLLED_SPECTRUM = 4
# Points of an FFT that is one matrix product. A longer one is split, if its length has a factor.
FFT_RADIX = 32
# Points of an FFT of prime length, beyond which Bluestein's convolution takes less work than the matrix.
FFT_LONGEST_PRIME = 128
# Elements, up to which comparing all pairs in vectors sorts sooner than a radix sort does.
SORT_BY_RANK = 128
# Bits in a digit of the radix sort. A longer digit saves a pass, once a row has so many elements as the last figure.
DIGIT_BITS, LONG_DIGIT_BITS, LONG_SORT = 8, 11, 8192
# Elements of the chunks whose minima top_k compares first. It takes the longest that the row has enough of.
TOP_K_CHUNKS = (16, 8)
# Elements of an array, up to which a long scatter into it is a masked reduction for each element, on vectors.
MAX_BINS = 16
# Results of top_k, up to which they are found one after another, and not by sorting.
TOP_K_BY_PASSES = 64
# How many times longer than k a row must also be for that.
TOP_K_ROW_RATIO = 4

# ----------------------------------------------------------------------------------------------------------------------
# Limits on the compiler's own work, and on that of the C++ compiler. The `building` group checks them.

# Operations that are searched for a proof that a value is not -0.
ZERO_SEARCH_DEPTH = 8
# Terms of a sum of integers that is kept as an Index.
MAX_INDEX_TERMS = 6
# Steps of a Pallas grid that are searched for a conflict. Of a larger grid, only a corner is searched.
MAX_SEARCHED_TRIPS = 1 << 20
# Groups of axes that are tried as the next loop of a nest.
NEST_TRIALS = 4
# Points of one statement that is unrolled, and operations that unrolling may add to a whole program.
MAX_UNROLLED_POINTS, MAX_UNROLLED_GROWTH = 512, 16_000
# The depth and the variables of an expression, beyond which it is given a name, to bound the work on each node.
MAX_VALUE_DEPTH, MAX_VALUE_VARIABLES = 200, 48
# Arrays that the statements of one loop may read from outside it. The C++ compiler's time is quadratic in them.
MAX_LOOP_INPUTS = 128
# Lines of C++ that a loop over lanes may grow to, when each of its values takes several registers.
MAX_LANE_LINES = 2000
# Lines of a body that may be written twice, so that only its last, partial trip is under a mask or a test.
MAX_PEELED_LINES = 100
# Instructions of mathematical functions that are inlined. Calls take far less time to compile, and little more to run.
MAX_INLINED_MATH = 1500
# Instructions of a function that is cut up, and of each part. Shorter parts would pass too much through memory.
LONG_FUNCTION, FUNCTION_WEIGHT = 1200, 500
# Instructions of the shortest run of lines that is worth a function.
MIN_FUNCTION = 125
# The instructions that a line counts as there: a call, one of the micro-kernels, a scattered load, and a vector store.
CALL_WEIGHT, MATMUL_WEIGHT, SPREAD_LOAD_WEIGHT, VECTOR_STORE_WEIGHT = 4, 30, 8, 2
# The instructions that g++ takes as long for as it does for a loop or a branch. They count only in filling files.
CONTROL_FLOW_WEIGHT = 20
# Instructions of a file, for which g++ takes about twice as long as it does to start, and the most files.
# There is at most one for each core, since each reads the headers again.
FILE_WEIGHT, MAX_FILES = 600, 8

# ----------------------------------------------------------------------------------------------------------------------
# Passes for any target. The `fuse`, `compiler` and `variations` groups check these.

# Trips that are assumed of a loop whose count depends on the data. It is a guess.
UNKNOWN_TRIPS = 30
# Elements of an axis that is unrolled. A longer one is worth vectors, unless the lanes already run along another axis;
# then the second figure holds.
SHORT_AXIS, SHORT_AXIS_IN_LANES = 7, 16
# Elements of an axis that is worth moving to the end of a temporary, since it fills a vector.
LONG_AXIS = 16
# Elements of an axis that suits vectors as well as any longer one. The last such axis moves, as other arrays end in it.
AMPLE_AXIS = 64
# Points of two unrelated statements, from which each gets the loops that suit its own layout.
CROSSWISE_POINTS = 2048
# Calls of mathematical functions, from which even a short axis is worth a vector with idle lanes.
MUCH_MATH = 12
# Elements of the shortest axis that is ever worth a vector with idle lanes.
MIN_AXIS_FOR_LANES = 3
# Operations, from which a short axis is worth a loop for the sake of threads.
WORK_FOR_THREADS = 1e6
# Work that all trips have in common may be repeated in each, up to so many operations plus so many times a trip's own.
FREE_REPEATED_WORK, REPEATED_WORK = 64, 4
# Lanes that can be expected to share such work, in an outermost loop.
EXPECTED_LANES = 16
# Trips of a loop that repay a transposed copy of a matrix, and the bytes of the largest such copy.
MIN_TRANSPOSED_TRIPS, MAX_TRANSPOSED_BYTES = 16, 8 << 20
# Elements of a row that needs no such copy. It is summed in vectors, and folding the last vector no longer counts.
LONG_ROW = 128
# The share of a buffer that one statement of a loop must write for the loop to count as sweeping the buffer.
SWEPT_SHARE = 0.5

# ----------------------------------------------------------------------------------------------------------------------
# A CPU's prices, in cycles unless stated. They only have to rank schedules. They are rounded from the throughputs and
# latencies of recent x86-64 cores, and were checked against benchmarks/pallas_variations.py.

# Instructions in each mathematical function of the headers, on a GPU too. About half of them depend on each other.
MATH_INSTRUCTIONS = {
    **dict.fromkeys(["exp", "exp2", "expm1", "logistic", "tanh"], 20),
    **dict.fromkeys(["log", "log2", "sin", "cos"], 30),
    **dict.fromkeys(["log1p", "erf", "erfc", "erf_inv", "tan", "atan", "atan2", "asin", "acos", "sinh", "cosh"], 45),
    **dict.fromkeys(["asinh", "acosh", "atanh", "cbrt", "pow"], 70),
    **dict.fromkeys(["lgamma", "digamma"], 100),
}
# Instructions in the other operations that take more than one.
CPU_INSTRUCTIONS = {"div": 8, "rem": 12, "sqrt": 10, "max": 4, "min": 4}
CPU_INSTRUCTIONS |= {"index": 0, "bit_cast": 0}  # the first is part of an address, and the second changes no bit
# Instructions in an operation on 16-bit floats, which are converted before and after it.
HALF_INSTRUCTIONS = 8
# From the start of one instruction to that of the next, and to that of one which needs its result.
ISSUE, LATENCY = 0.5, 4
# For each element of a function that has no version for vectors.
SCALAR_MATH_CYCLES = 100
# For waking the threads, and waiting for the last of them.
WAKING = 30_000
# For the same inside a loop, where the threads stay awake. Most of it is for moving arrays between the cores' caches.
MEETING = 5_000
# The work that a core looks ahead to overlap independent trips, and the share of a wait that nothing else fills.
WINDOW, EXPOSED_WAIT = 100, 0.9
# For each element of a vector that is not contiguous in memory.
SCATTERED = 1.5
# The same if each lane has an index of its own.
GATHERED = 2.5
# The same for elements that evict each other from the cache, and the bytes between two such elements.
FAR_APART, FAR_BYTES = 4.0, 1024
# For moving on to a stretch of a large array that does not follow the last one.
JUMP = 30
# For a vector of a temporary that is in the second cache, and for one that is beyond it.
L2_ACCESS, MEMORY_ACCESS = 1, 2
# For each vector of an array that is streamed from beyond the first cache.
L2_STREAM = 2
# The share of a cache, or of the registers, that one buffer can fill and still stay there.
USABLE_SHARE = 0.5
# For folding the lanes of a vector into a scalar.
ACROSS = 12
# For each element of the left side that the micro-kernels broadcast.
BROADCAST = 0.6
# Points, from which a product in lanes is priced as a call of the micro-kernels.
MIN_LANE_PRODUCT = 32
# For packing the right side of a product: for each vector, and for each row.
PACKING_PER_VECTOR, PACKING_PER_ROW = 2, 8
# Rows of a product, up to which its right side is read where it is. This must agree with matmul.h.
UNPACKED_ROWS = 12
# For a call of the micro-kernels, or of a thunk.
CALL = 40
# Factors on the time of a loop that carries more than fits in the registers, and of lanes that are under a mask.
SPILLING, MASKING = 1.3, 1.05
# Values that a loop needs registers for, besides those that it carries.
SPARE_VALUES = 2
# The share of time that is lost to the slowest lane, for each doubling of the lanes.
SLOWEST_LANE = 0.07
# The share of trips that are assumed to enter a branch whose condition is an equality.
RARE_BRANCH = 0.1
# The share of the program's time that each line of code counts as, for the time that it takes to build.
COST_PER_LINE = 1e-4
# The greatest share of its time that a nest without a loop is expected to save by more registers for each value.
MOST_REGISTER_GAIN = 0.5
# Lines beyond which the cost of code stops growing.
MAX_PRICED_LINES = 100
# For a vector access to a temporary that is masked, and one that is not contiguous, counted in plain loads.
MASKED_ACCESS, SPREAD_ACCESS = 3, 16
# How many times cheaper blocks must make a large temporary's accesses. That count leaves out misses of the cache.
BLOCKED_LAYOUT_GAIN = 2
# A temporary's rows are made longer if they are a multiple of these bytes, and at least so many. A first cache has
# 8 to 12 places for all of the lines that are a multiple of 4 KiB apart.
CROWDING_BYTES, CROWDING_ROWS = 1024, 8

# ----------------------------------------------------------------------------------------------------------------------
# A CPU's schedules. The `pallas`, `variations` and `fuse` groups check these.

# Trips that threads should have to share. Outer loops are joined until they have so many.
ENOUGH_TASKS = 64
# Tasks for each core, below which the nests inside a loop on threads may take threads too.
FEW_TASKS_PER_CORE = 2
# Elements, from which a carry takes turns between two buffers. A smaller one may stay in registers.
MIN_SWAPPED = 256
# Points at which the conditions of a stencil are tried, and the share of them that must be far from any edge for the
# interior to get code of its own.
EDGE_SAMPLES, INTERIOR_SHARE = 16, 0.3
# Lines of a stencil that may be written twice for that.
MAX_STENCIL_LINES = 400
# Trips of a loop that repay sorting the indices of a scatter in it, the fewest updates that do, and the fewest
# updates for each element of the result.
MIN_INSPECTED_TRIPS, MIN_INSPECTED_UPDATES, MIN_SEGMENT = 8, 512, 3
# Segments that are sorted by length, and the lengths that are told apart. A longer one can afford a wrong guess.
SORTED_SEGMENTS, SORTED_LENGTHS = 1024, 32
# Instructions in each update of a scatter, and in all of them, from which its arithmetic is done beforehand on vectors.
MIN_PREPARED_INSTRUCTIONS, MIN_PREPARED_WORK = 6, 384
# Registers for each value that are tried. A loop inside the lanes waits on its own results, so it may want more.
LANE_REGISTERS, LANE_REGISTERS_IN_LOOP = (1, 2, 4), (1, 2, 4, 8)
# Bytes of the temporaries of one group of lanes, which every thread needs a copy of.
MAX_LANE_BYTES = 32 << 20
# The most rows and columns of the tiles that are tried for a matrix product, so that its operands stay in the cache.
PRODUCT_TILES = ((96, 128), (192, 256))
# Elements that the width of a tile is a multiple of, so that its rows are whole vectors.
TILE_COLUMN_BLOCK = 64
# Rows of the tiles that are tried for a product of a few rows, so that threads can share them.
FEW_PRODUCT_ROWS = 4
# Rows of a tile whose only purpose is to share the work that all trips have in common.
SHARING_ROWS = 16
# Elements in the row of a tile that a loop streams through memory.
STREAMED_ROW = 1024
# Columns and multiplications of the smallest product for the micro-kernels. A smaller one costs less than the call.
MIN_PRODUCT_COLUMNS, MIN_PRODUCT_WORK = 8, 512
# Elements of an input that one trip may copy for its lanes, and how often it must read each to repay the copy.
MAX_STAGED, MIN_STAGED_READS = 4096, 1.5
# Registers of partial sums, so that no addition waits for the last one: in vectors, and in scalars.
PARTIAL_SUMS, SCALAR_PARTIAL_SUMS = 8, 4
# Points of a reduction in lanes, from which it computes a block of results at once, and the share of the registers that
# those results may fill.
MIN_BLOCKED_POINTS, BLOCK_SHARE = 64, 0.6
# Terms that each partial sum must have to be worth its start and its final addition.
MIN_PARTIAL_TERMS = 8
# Bytes of scratch that are put on the stack, which is well within that of any thread.
STACK_BYTES = 16_384
# Bytes of scratch that come from the runtime's spare memory. XLA gets so large a block from the system for each call,
# and faulting its pages in can take longer than the work.
SPARE_BYTES = range(128 << 10, 256 << 20)

# ----------------------------------------------------------------------------------------------------------------------
# Polling for Ctrl-C, in instructions. These are estimates; tests/python/test_fuse.py checks that loops stop.

# The work from one poll to the next, which is about a millisecond at most.
POLL_INTERVAL = 1 << 21
# The work of a whole loop that need never poll.
BRIEF_LOOP = 1 << 25
# The work that is assumed of a call. The runtime also times the calls that turn out to be slow.
POLLED_CALL = 1 << 16
# The work that is assumed of a row of a sparse array.
POLLED_ROW = 1 << 10
# Multiplications in one instruction of the micro-kernels.
PRODUCTS_PER_INSTRUCTION = 16

# ----------------------------------------------------------------------------------------------------------------------
# A GPU's prices. They are rounded from an H100's figures, and the `gpu` group of benchmarks checks them.

# Instructions in the operations that take more than one, apart from the mathematical functions above.
GPU_INSTRUCTIONS = {"div": 8, "rem": 12, "sqrt": 8}
# Multiprocessors, and their schedulers, of which each issues one instruction of one warp in a cycle.
MULTIPROCESSORS, SCHEDULERS = 132, 528
# Threads that the whole GPU holds at once.
RESIDENT_THREADS = MULTIPROCESSORS * 2048
# The clock, and the bandwidth of global memory.
GPU_CYCLES_PER_SECOND, GPU_BYTES_PER_SECOND = 1.7e9, 2.5e12
# Seconds for a launch, for the host to learn the condition of a branch or a loop, and for a call of cuSOLVER.
LAUNCH_SECONDS, DECISION_SECONDS, SOLVER_SECONDS = 2.5e-6, 10e-6, 20e-6
# Cycles from one instruction of a warp to its next, and further cycles for each thread of a team, whose warps share one
# multiprocessor.
WARP_LATENCY, CROWDING = 4, 1 / 192
# Instructions' worth of each 128 bytes that a warp's access is spread over, of a barrier, and of a shuffle.
GPU_ACCESS, BARRIER, SHUFFLE = 4, 10, 4
# Such stretches of 128 bytes in an access whose addresses follow no pattern.
GATHERED_STRETCHES = 16

# ----------------------------------------------------------------------------------------------------------------------
# A GPU's schedules. These are estimates; tests/python/test_cuda_code.py checks the registers and accesses they give.

# Threads of the teams that are tried. A shorter axis is unrolled.
TEAM_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024)
# Points of a team's widest statement for each thread, which is as many as stay in registers with ease.
POINTS_PER_THREAD = 8
# A team stays below so many threads for each point of its widest statement.
MAX_THREADS_PER_POINT = 2
# Operations of a nest that gets its own launch. One block gets through fewer in the time that a launch takes.
WORTH_A_LAUNCH = 50_000
# A prologue may take so many operations, plus this share of those of one trip, up to this limit.
FREE_PROLOGUE, PROLOGUE_SHARE, MAX_PROLOGUE = 32, 0.25, 4096
# Threads of a block, if its teams are no larger than a warp and there are enough of them to fill the GPU.
BLOCK_OF_TEAMS = 128
# Short trips that one thread takes, so that enough loads are in flight to keep the memory busy.
SHORT_TRIPS_PER_THREAD = 4
# Times that the trips must fill the GPU before a thread takes several.
MIN_WAVES = 2
# Bytes of a thread's stack. CUDA sets them aside for every thread that the GPU could hold, outside XLA's memory.
GPU_STACK_BYTES = 2048
# Bytes of a launch's temporaries. A grid is cut down to fit, but keeps a block for each multiprocessor.
GPU_SCRATCH_BYTES = 4 << 30
# Bytes of a temporary that every thread of a team has a copy of, and elements that one thread keeps in registers.
MAX_REPLICATED_BYTES, MAX_DISTRIBUTED = 128, 16
# Trips of a loop that is unrolled so that its elements can be in registers, and the operations that this may give.
GPU_UNROLLED_TRIPS, GPU_UNROLLED_NODES = 16, 2048
