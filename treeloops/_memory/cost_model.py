"""Every number that was tuned for speed, with its reason, for each platform.

`cost_model()` returns the numbers for the platform that a loop is traced for. No number here
changes a result beyond rounding. Each group below belongs to the one pass or module that its
docstring names. The defaults are the CPU's numbers, measured with `make bench`. The accelerators'
numbers follow from the programs that XLA compiles for a GPU, and have not been timed.

  - A *checkpoint* is a copy of a loop's carry, from which a gradient replays later steps. The
  *schedule* decides where checkpoints are taken, and is consulted once in each *interval*.
  - A step's *residuals* are the values that its derivative needs, and the *tape* holds them for
  consecutive steps. A *block* is the steps that are replayed onto the tape together. The *taped
  prefix* is the first steps, which the first pass tapes so that they need no replay.
  - The *queue* holds the operands of several steps, so that one product can add them all to the
  cotangent of a weight.
- A *table* is a large array that a step reads or writes a few rows at a time.
  - A *lane* is one element of a `vmap`'s batch. Once most lanes have finished, the rest can be
  *regrouped* to run in smaller *groups*. A *width* is the number of lanes that step together.
"""

import contextlib
import dataclasses
from typing import Literal

import jax

KIB, MIB = 2**10, 2**20


@dataclasses.dataclass(frozen=True)
class PlanCosts:
    """How `_memory/budget.py` divides memory between checkpoints and the tape."""

    # The size of the tape onto which a block of steps is replayed. This size stays in one core's
    # cache, even when a second derivative doubles the tape.
    tape_bytes: int = 512 * KIB
    # A scan whose steps all fit in this size is taped by the first pass, and is never replayed.
    # Saving a whole replay is worth leaving the cache.
    whole_tape_bytes: int = MIB
    # The longest block of a loop that may stop early. XLA fills a tape with zeros whether or not
    # the steps use it, and blocks of this length already make the schedule's own cost negligible.
    longest_block: int = 128

    # The size of the taped prefix. Even outside the cache, reading a tape is cheaper than a replay.
    # With the queue, the tape then stays under the documented 8 MiB.
    prefix_bytes: int = 5632 * KIB
    # The fewest and the most steps in a prefix, unless a block is longer. The upper limit is for a
    # loop that may stop early, which pays for the zeros in the rows that it does not use.
    shortest_prefix: int = 4
    longest_prefix: int = 64
    # A scan gets a prefix only if the prefix holds this share of its steps. A smaller share does
    # not repay compiling the step once more.
    least_prefix_share: float = 0.25

    # The number of checkpoints for a loop with no step limit. A limit of a few hundred thousand
    # steps gets the same number.
    checkpoints_without_limit: int = 64
    # A carry that is small beside the tape gets up to this many checkpoints, so that no step is
    # replayed twice.
    most_spare_checkpoints: int = 512
    # A step with fewer bytes of residuals gets no spare checkpoints, since it is quicker to replay
    # such a step than to fill the slots.
    tiny_step_bytes: int = 256
    # A table whose reads are logged falls back on checkpoints if the log runs out of rows. It gets
    # just enough checkpoints that no step is replayed more often than this, because their memory is
    # set aside whether or not they are needed. Three checkpoints then serve 400 steps.
    most_replays_without_log: int = 12

    # The fewest steps in a checkpoint interval, on a platform where each consultation of the
    # schedule waits for the host.
    shortest_interval: int = 1
    # The most segments into which an interval is divided at one level. Each level costs one replay.
    largest_branching: int = 1
    # The size in bytes of the largest carry whose intervals are divided. A step on a larger carry
    # takes longer than the wait for the host.
    largest_divided_carry: int = 0


@dataclasses.dataclass(frozen=True)
class EngineCosts:
    """How `_engine/` runs its loops."""

    # The steps in one unrolled chunk. Above 1, it says that each test of a loop's condition waits
    # for the host.
    chunk_steps: int = 1
    # A lane in a group takes a checkpoint at most once in about this many steps, since each
    # checkpoint interrupts the whole group. The longest block has the same length.
    group_checkpoint_steps: int = 128
    # A backward pass that recovers states by an inverse samples the magnitude of every variable at
    # least this many times.
    fewest_checks: int = 32
    # The most steps between two such samples. It is a prime, so that the samples do not fall into
    # step with a periodic input.
    most_steps_between_checks: int = 17

    @property
    def waits_for_host(self) -> bool:
        """Whether a loop is slow unless the compiler knows its number of steps."""
        return self.chunk_steps > 1


@dataclasses.dataclass(frozen=True)
class QueueCosts:
    """When `_engine/queue.py` defers the products that make a weight's cotangent."""

    # The most bytes of operands that wait for one product. With 0, no product is deferred.
    most_bytes: int = 1280 * KIB
    # A smaller weight stays in the first-level cache, where adding to its cotangent is cheap.
    least_weight_bytes: int = 64 * KIB
    # The weight must be this many times as large as one step's operands. Otherwise writing the
    # queue costs as much as the queue saves.
    least_ratio: int = 2
    # The deferred product aims to sum this many rows. More rows gain little.
    rows: int = 128
    # A product of fewer rows is slower than the outer products, which XLA fuses.
    fewest_rows: int = 16
    # The fewest and the most steps that the queue holds. Even a short loop pays for a whole queue.
    fewest_steps: int = 4
    most_steps: int = 32


@dataclasses.dataclass(frozen=True)
class LoweringCosts:
    """Which passes of `_lowering/` apply."""

    # Inside a loop, XLA's CPU back end has a fast convolution only for the layouts NHWC and HWIO.
    channels_last: bool = True
    # Whether to round each product before it is added, so that a replay repeats the first pass bit
    # for bit. On average that costs under 5%; docs/performance.md has the figures.
    fixes_rounding: bool = True


@dataclasses.dataclass(frozen=True)
class LayoutCosts:
    """When `_lowering/lanes_last.py` stores the lane axis last, and writes products out."""

    # A step is small if no array that it computes on has more entries than this, for one lane. A
    # larger array fills vector instructions by itself. With 0, no step is small.
    most_entries: int = 512
    # The lane axis goes last if it has this many entries, which fill one vector instruction.
    fewest_lanes: int = 8
    # A product or a reduction is written out if each entry of its result has at most this many
    # terms. More terms take too long to compile.
    most_terms: int = 16
    # A matrix of each lane is factorised by written-out operations if it has at most this many
    # rows.
    most_rows: int = 6
    # Without a lane axis, two matrices are multiplied in that way up to this many multiplications.
    most_lone_products: int = 512


@dataclasses.dataclass(frozen=True)
class InPlaceCosts:
    """Which arrays `_in_place/` and the batching rule update in place."""

    # An array is a table if it has this size, and is `table_ratio` times the part that a step
    # touches. Below these limits, a copy costs no more than the kernels that avoid the copy.
    least_table_bytes: int = KIB
    table_ratio: int = 8
    # The smallest table whose reads may be logged. Copying a smaller table costs less than
    # compiling a second backward pass.
    read_log_bytes: int = 256 * KIB
    # The smallest batched array that is overwritten in place, at the price of a conditional.
    least_batch_bytes: int = 256 * KIB

    def is_table(self, size: int, touched: int) -> bool:
        """Whether to update `size` bytes in place, if a step touches `touched` of those bytes."""
        return size >= max(self.least_table_bytes, self.table_ratio * touched)


@dataclasses.dataclass(frozen=True)
class StepCosts:
    """How `_analysis/step_time.py` estimates a step. Fitted to 14 bodies, at 1 to 256 lanes."""

    # The time to start a kernel, and the number of small operations that XLA fuses into one kernel.
    kernel_seconds: float = 60e-9
    fused_operations: int = 40
    # The time for each byte that is moved, that is multiplied in a product, and that goes through a
    # costly function such as `exp`.
    byte_seconds: float = 0.015e-9
    product_seconds: float = 0.006e-9
    costly_seconds: float = 0.25e-9
    # The steps that an inner loop is assumed to take, if its length is not known.
    nominal_steps: int = 32


@dataclasses.dataclass(frozen=True)
class WidthCosts:
    """How `_memory/widths.py` decides the number of lanes that run at a time."""

    # Lanes are regrouped only if there are this many, and a step of all lanes takes `least_gain`
    # times as long as a step of one group. A smaller gain does not repay compiling a second width.
    fewest_lanes: int = 16
    least_gain: float = 3.0
    # The width of a group is chosen to suit a batch whose slowest lane takes this many times the
    # mean number of steps. That is about the largest of a few thousand draws from a log-normal
    # distribution.
    straggler: int = 25
    # Copies and finished lanes make a group's step this many times as slow. A group of one lane has
    # neither cost.
    group_overhead: float = 2.0
    # All lanes run together until at most this share of them is left, however cheap groups seem.
    # The estimates are rough, and a wide step can use every core.
    largest_rest: float = 0.5
    # A group takes in new lanes once this share of its lanes has finished. A smaller share copies
    # lanes more often, and a larger share leaves more lanes idle.
    refill_share: float = 0.25
    # A batch of solves runs one solve at a time if the state of one solve fits in a core's
    # second-level cache, and the shared data fit in its first-level cache. Larger shared data are
    # better multiplied for many lanes at once.
    lone_solve_bytes: int = 512 * KIB
    lone_shared_bytes: int = 32 * KIB
    # A solve whose whole state is this small has only scalars, which use vector instructions only
    # across lanes. It runs in groups of `scalar_group`.
    scalar_solve_bytes: int = 160
    scalar_group: int = 128
    # If the step calls foreign code, a group's width is the number of lanes divided by
    # `foreign_group_divisor`, and groups take over once the lanes that are left fill
    # `foreign_groups` groups. A straggler then costs under twice the mean, and no step costs over
    # four times a step of the whole batch.
    foreign_group_divisor: int = 32
    foreign_groups: int = 4
    # Whether lanes may run in groups from the first step, which compiles the step at one width. The
    # numbers below say when they do. So does `vmap` of a gradient, whose lanes share no product,
    # and whose tapes together overflow the cache.
    may_start_in_groups: bool = True
    # A step that is not small has one width if a group is at most this many times as slow, for each
    # lane, as the whole batch.
    one_width_loss: float = 1.1
    # A small step runs in groups of `vector_group` if it has `vector_lanes` lanes. That width fills
    # vector instructions and stays in the cache. With fewer lanes, a straggler would hold up too
    # large a share of them.
    vector_group: int = 64
    vector_lanes: int = 1024
    # A loop with uneven inner loops runs one lane at a time if an inner step takes this long, which
    # hides the cost of starting its kernels. Otherwise a small step runs in groups of `nest_group`.
    lone_inner_seconds: float = 1e-6
    nest_group: int = 32


@dataclasses.dataclass(frozen=True)
class WindowCosts:
    """How `_window_map.py` sizes a vectorised chunk of windows."""

    # The size of the windows of one chunk, which then stay in a core's cache.
    chunk_bytes: int = 512 * KIB
    # The most bytes that the user's function and its gradient hold at once for a chunk, before XLA
    # fuses anything. This leaves room for the few window-sized arrays that a simple statistic
    # makes.
    working_bytes: int = 8 * MIB


@dataclasses.dataclass(frozen=True)
class DiffraxCosts:
    """How `_interop/` runs a Diffrax solve."""

    # The stages of a Runge-Kutta step are unrolled up to this many operations in all. Past that,
    # the time to compile grows by more than the run gains.
    most_unrolled_operations: int = 400
    # The stages for a smaller state are left in a loop, which XLA compiles to one kernel.
    least_unrolled_state_bytes: int = 64
    # The size of the tape of the inner loop that saves the solution, or `None` for the default.
    # XLA's CPU runtime runs a loop on one thread, with no scheduling, if none of its arrays is
    # larger than this.
    saving_tape_bytes: int | None = 512


@dataclasses.dataclass(frozen=True)
class SkippingCosts:
    """How `_foreign/` computes the steps that a scan skips."""

    # Those steps get a loop of their own only if one takes at most this share of a whole step's
    # time. The second loop has to be compiled too.
    most_skipped_share: float = 0.5
    # The outputs of all those steps are computed at once if no temporary of one step is larger than
    # the step's rows of `xs` and `ys` by more than this, which leaves room for a few scalars.
    spare_row_bytes: int = 32


@dataclasses.dataclass(frozen=True)
class SolverCosts:
    """The choices of `solvers/`."""

    # Up to this many parameters, a solver carries its many scalars in a few short arrays. So small
    # a solve spends its time on a kernel and a copy for each array, and packing halves that time.
    packed_parameters: int = 1024
    # The length of each packed array. XLA does not fuse a longer concatenation.
    packed_scalars: int = 8
    # Up to this many entries, several reductions share one kernel. That kernel has no vector
    # instructions, and sums in order, so a longer array is better reduced by a kernel for each.
    jointly_reduced: int = 1024
    # Up to this many entries, a product with the L-BFGS history is written elementwise. Under
    # `vmap`, a matrix product is one call for each lane, which costs more than this much
    # arithmetic.
    elementwise_entries: int = 2048
    # A sum over a history of up to this length is unrolled. A longer one takes too long to compile.
    unrolled_history: int = 16
    # Whether to ask for an exact `float32` product by its algorithm, and not by its precision. In
    # JAX 0.12, any precision but the default makes a product with a vector ten times as slow on a
    # CPU.
    names_algorithm: bool = True
    # Up to this many unknowns, a Jacobian is factorised by elementwise operations, which cost less
    # than a call of LAPACK and are vectorised under `vmap`.
    written_out_unknowns: int = 6
    # A Jacobian is stored and factorised if it has at most this many columns, or if the matrix to
    # factorise has at most `dense_entries`. A step then holds about five such matrices.
    always_dense_unknowns: int = 16
    dense_entries: int = 2**21


@dataclasses.dataclass(frozen=True)
class CostModel:
    """All the tuned numbers for one platform."""

    platform: str
    plan: PlanCosts = PlanCosts()
    engine: EngineCosts = EngineCosts()
    queue: QueueCosts = QueueCosts()
    lowering: LoweringCosts = LoweringCosts()
    in_place: InPlaceCosts = InPlaceCosts()
    step: StepCosts = StepCosts()
    widths: WidthCosts = WidthCosts()
    windows: WindowCosts = WindowCosts()
    diffrax: DiffraxCosts = DiffraxCosts()
    solver: SolverCosts = SolverCosts()
    skipping: SkippingCosts = SkippingCosts()
    layout: LayoutCosts = LayoutCosts()


CPU = CostModel("cpu")

# With XLA's default flags, a GPU waits for the host at each test of a loop whose trip count is not
# known. A conditional is recorded in a CUDA graph, and does not wait, unless it holds a loop, a
# callback or a call to cuSOLVER, or has too few operations around it to make a graph.
GPU = CostModel(
    "gpu",
    PlanCosts(
        # Memory is plentiful and no cache holds a tape. This size leaves room, within 128 MiB, for
        # a second derivative or for an inner loop's tape.
        tape_bytes=64 * MIB,
        whole_tape_bytes=64 * MIB,
        prefix_bytes=64 * MIB,
        # Each block runs a few loops that wait for the host, and filling a tape is nearly free.
        longest_block=1024,
        longest_prefix=1024,
        # An interval waits about seven times, which is then a tenth of the waits for the condition.
        shortest_interval=64,
        largest_branching=16,
        largest_divided_carry=16 * MIB,
    ),
    # A chunk is about the square root of the longest block, which gives a block the fewest tests.
    EngineCosts(chunk_steps=32),
    # The queue adds a few kernels to each step. In the time that those take to start, the device
    # adds to a cotangent of many megabytes, which is all that the queue would save.
    QueueCosts(most_bytes=0),
    # XLA picks the layouts itself. Some kernels add in no fixed order, so a replay differs anyway.
    LoweringCosts(channels_last=False, fixes_rounding=False),
    # Even in a CUDA graph, a conditional adds two or three kernels, for its predicate and its
    # branch. The device moves about this many bytes in the time that those kernels take to start.
    InPlaceCosts(least_batch_bytes=32 * MIB),
    # An H100 starts a kernel in a few microseconds, moves 3 TB a second, and multiplies in TF32.
    StepCosts(
        kernel_seconds=4e-6,
        fused_operations=4,
        byte_seconds=0.0004e-9,
        product_seconds=0.000002e-9,
        costly_seconds=0.0002e-9,
    ),
    # A wider batch is never slower on a GPU.
    WidthCosts(group_overhead=1.3, lone_solve_bytes=0, may_start_in_groups=False),
    # A chunk has to fill the device.
    WindowCosts(chunk_bytes=32 * MIB, working_bytes=256 * MIB),
    # A GPU never compiles a loop to one kernel.
    DiffraxCosts(least_unrolled_state_bytes=0, saving_tape_bytes=None),
    # Not every accelerator has the named algorithm.
    SolverCosts(names_algorithm=False),
    # With its lanes last, a small step compiles to more kernels, and starting those is its cost.
    layout=LayoutCosts(most_entries=0),
)

# No program for a TPU has been compiled, only lowered, so these are the GPU's numbers unchanged.
TPU = dataclasses.replace(GPU, platform="tpu")

# A user who limits the checkpoints is short of memory, so on any platform the tape is then at most
# this size. A second derivative doubles the tape.
FRUGAL_TAPE_BYTES = MIB

# A value that `jnp.where` may discard is kept out of the gradient if it is computed from arrays of
# at most this size. Masking a larger array would copy its cotangent for each lane of a `vmap`.
DISCARDED_BYTES = 128

# The size that a plan assumes for a symbolic dimension.
NOMINAL_SIZE = 256

_MODELS = {model.platform: model for model in (CPU, GPU, TPU)}
# The platform that the innermost `tuned_for` names, if any. JAX includes it in `jit`'s cache key.
_chosen = jax.make_user_context(None)


def tuned_for(platform: Literal["cpu", "gpu", "tpu"] | str) -> contextlib.AbstractContextManager:
    """Makes the loops and solves traced inside this context plan for another platform.

    By default they suit the default device. Use this to export or to compile ahead of time. It
    changes speed and memory, never a result beyond rounding, and is part of `jit`'s cache key.

    Args:
        platform: `"cpu"`, `"gpu"` or `"tpu"`.

    Example:
        ```python
        def final(x):
            return tl.scan(lambda x, _: (jnp.sin(x), None), x, length=1000)[0].sum()

        with tl.tuned_for("gpu"):
            assert "replayed: no" in tl.explain(jax.grad(final), jnp.ones(1000))
        ```
    """
    if not isinstance(platform, str) or platform not in _MODELS:
        raise ValueError(f"`platform` must be 'cpu', 'gpu' or 'tpu', not {platform!r}.")
    return _chosen(platform)


def cost_model() -> CostModel:
    """Returns the model for `tuned_for`'s platform, or else for the default device.

    An unknown kind of device counts as a GPU.
    """
    device = jax.config.values["jax_default_device"]
    platform = _chosen.value or getattr(device, "platform", device) or jax.default_backend()
    return _MODELS.get(platform, GPU)
