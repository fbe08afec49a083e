// Random windows, epochs, datatypes and operations, against a plain model in memory.
//
// Each round cuts every rank's window into slots. A slot gets a series of operations from one
// origin, which overlap and seldom have a flush between them, or else the same commutative
// accumulate from all ranks. A slot's plan follows from the seed, so its origin and its target both
// know what must come out.
#include <stdlib.h>
#include <string.h>

#include "tests/mpi/tests.h"
#include "tests/mpi/window_types.h"

enum { kSlots = 5, kSlotBytes = 96 * kKiB, kMostSteps = 16, kMisalignment = 8 };

typedef enum { kPut, kGet, kAccumulate, kGetAccumulate, kFetchAndOp, kCompareAndSwap } Verb;
typedef enum { kByFence, kByPost, kByLock, kByLockAll, kEpochCount } Epoch;

// `count` of `type` reach `elements` elements, at these multiples of the basic type's extent.
typedef struct {
    MPI_Datatype type;
    int count;
    int first;  // where the buffer or the displacement points, in the same unit
    int* places;
} Shape;

typedef struct {
    Verb verb;
    MPI_Op op;
    int origin;
    int elements;
    int offset;  // in elements, from the slot's start
    Shape at_origin, at_result, at_target;
    char *operand, *result, *expected;
    char *in, *out;  // the origin's buffers, which start as `operand` and `result`
    MPI_Request request;
} Step;

typedef struct {
    const BasicType* basic;
    int shift;
    int bytes;  // that the steps can reach
    char* model;
    int step_count;
    Step steps[kMostSteps];
} Slot;

static uint64_t state;

static int pick(int choices) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)((state >> 33) % choices);
}

// The places are below 3 * elements, and below `elements` if it must be `plain`.
static Shape pick_shape(const BasicType* basic, int elements, bool plain) {
    Shape shape = {basic->type, elements, 0, malloc(elements * sizeof(int))};
    int block = 1 + pick(pick(3) ? 4 : elements);
    while (elements % block != 0) --block;
    const int blocks = elements / block;
    const int stride = block + 1 + pick(block);
    const int form = pick(plain ? 3 : 7);
    for (int i = 0; i < elements; ++i)
        shape.places[i] = form < 3 ? i : i / block * stride + i % block;
    if (form < 2) return shape;

    shape.count = form == 2 || form == 3 ? blocks : 1;
    if (form == 2) {
        MPI_Type_contiguous(block, basic->type, &shape.type);
    } else if (form == 3) {
        MPI_Datatype inner;
        MPI_Type_contiguous(block, basic->type, &inner);
        MPI_Type_create_resized(inner, 0, (MPI_Aint)stride * basic->extent, &shape.type);
        MPI_Type_free(&inner);
    } else if (form == 4) {
        MPI_Type_vector(blocks, block, stride, basic->type, &shape.type);
    } else if (form == 5) {
        shape.first = (blocks - 1) * stride;
        for (int i = 0; i < elements; ++i)
            shape.places[i] += shape.first - 2 * (i / block * stride);
        MPI_Type_create_hvector(blocks, block, -(MPI_Aint)stride * basic->extent, basic->type,
                                &shape.type);
    } else {
        int* lengths = malloc(2 * sizeof(int) * elements);
        int* starts = lengths + elements;
        int count = 0;
        for (int done = 0, place = pick(2); done < elements; ++count, place += pick(3)) {
            const int length = 1 + pick(block);
            lengths[count] = length < elements - done ? length : elements - done;
            starts[count] = place;
            for (int i = 0; i < lengths[count]; ++i) shape.places[done++] = place++;
        }
        MPI_Type_indexed(count, lengths, starts, basic->type, &shape.type);
        free(lengths);
    }
    MPI_Type_commit(&shape.type);
    return shape;
}

static char* pick_values(const BasicType* basic, int bytes) {
    char* values = memset(malloc(bytes), 0x5a, bytes);
    for (int at = 0; at + basic->extent <= bytes; at += basic->extent) {
        const int first = pick(7) - 3;
        set_element(basic, values + at, first, pick(4));
    }
    return values;
}

static MPI_Op pick_op(const BasicType* basic, bool fetches, bool commutes) {
    for (;;) {
        const Operator* candidate = &kOperators[pick(kOperatorCount)];
        const bool ordered = candidate->op == MPI_REPLACE || candidate->op == MPI_NO_OP;
        if ((candidate->kinds & basic->kind) && (fetches || candidate->op != MPI_NO_OP) &&
            !(commutes && ordered))
            return candidate->op;
    }
}

static void run_model(Slot* slot, Step* step) {
    const BasicType* basic = slot->basic;
    const size_t extent = basic->extent;
    for (int i = 0; i < step->elements; ++i) {
        char* cell = slot->model + (step->offset + step->at_target.places[i]) * extent;
        const char* operand = step->operand + step->at_origin.places[i] * extent;
        if (step->verb != kPut && step->verb != kAccumulate)
            copy_element(basic, step->expected + step->at_result.places[i] * extent, cell);
        if (step->verb != kCompareAndSwap || memcmp(cell, operand + extent, extent) == 0)
            combine_element(basic, step->op, cell, operand);
    }
}

static void add_step(Slot* slot, Verb verb, MPI_Op op, int origin, int elements) {
    Step* step = &slot->steps[slot->step_count++];
    if (verb >= kFetchAndOp) elements = 1;
    *step = (Step){.verb = verb, .op = op, .origin = origin, .elements = elements};
    step->request = MPI_REQUEST_NULL;
    const int room = slot->bytes / slot->basic->extent;
    const bool plain = 3 * elements > room;
    if (pick(2)) step->offset = pick(room - (plain ? elements : 3 * elements) + 1);
    Shape* shapes[] = {&step->at_origin, &step->at_result, &step->at_target};
    for (int i = 0; i < COUNT_OF(shapes); ++i) {
        *shapes[i] = verb < kFetchAndOp ? pick_shape(slot->basic, elements, plain)
                                        : (Shape){slot->basic->type, 1, 0, calloc(1, sizeof(int))};
    }
    step->operand = pick_values(slot->basic, slot->bytes);
    step->result = pick_values(slot->basic, slot->bytes);
    step->expected = memcpy(malloc(slot->bytes), step->result, slot->bytes);
    run_model(slot, step);
}

// Copies the slot's first state to `memory`, unless that is null.
static void plan_slot(Slot* slot, uint64_t key, char* memory) {
    state = key;
    const BasicType* basic = &kBasicTypes[pick(kBasicTypeCount)];
    const int most = (kSlotBytes - kMisalignment) / basic->extent / 3;
    const int sizes[] = {1, 1 + pick(8), 1 + pick(100), most / 2 + pick(most / 2)};
    const int elements = sizes[pick(COUNT_OF(sizes))];
    *slot = (Slot){.basic = basic, .bytes = 3 * elements * basic->extent};
    slot->shift = pick(2) ? 0 : pick(kMisalignment);
    slot->model = pick_values(basic, slot->bytes);
    if (memory) copy_buffer(memory + slot->shift, slot->model, slot->bytes);

    const int origin = pick(job.size);
    if (pick(6) == 0 && basic->kind != kReal && basic->kind != kComplex) {
        MPI_Op op = pick_op(basic, false, true);
        for (int rank = 0; rank < job.size && rank < kMostSteps; ++rank)
            add_step(slot, kAccumulate, op, rank, elements);
        return;
    }
    for (int steps = 1 + pick(5); steps > 0; --steps) {
        const Verb verb = pick(2) ? pick(2) : kAccumulate + pick(basic->kind == kInteger ? 4 : 3);
        MPI_Op op = verb == kGet ? MPI_NO_OP : MPI_REPLACE;
        if (verb > kGet && verb != kCompareAndSwap) op = pick_op(basic, verb != kAccumulate, false);
        // Only a put or a get takes the whole slot: the adapter's atomics would need too long.
        const int lengths[] = {elements, 1 + pick(elements), 3 * elements - pick(elements)};
        add_step(slot, verb, op, origin, lengths[pick(verb <= kGet ? 3 : 2)]);
    }
}

static void free_types(const Slot* slot, Step* step) {
    Shape* shapes[] = {&step->at_origin, &step->at_result, &step->at_target};
    for (int i = 0; i < COUNT_OF(shapes); ++i) {
        if (shapes[i]->type != slot->basic->type) MPI_Type_free(&shapes[i]->type);
        shapes[i]->type = slot->basic->type;
    }
}

static void issue(const Slot* slot, Step* step, int target, MPI_Aint at, bool request,
                  MPI_Win win) {
    const MPI_Aint extent = slot->basic->extent;
    const Shape o = step->at_origin, r = step->at_result, t = step->at_target;
    step->in = allocate_buffer(slot->bytes);
    step->out = allocate_buffer(slot->bytes);
    copy_buffer(step->in, step->operand, slot->bytes);
    copy_buffer(step->out, step->result, slot->bytes);
    const char* in = step->in + o.first * extent;
    char* out = step->out + r.first * extent;
    MPI_Request* handle = &step->request;
    at += slot->shift + (step->offset + t.first) * extent;
    if (step->verb == kFetchAndOp) {
        MPI_Fetch_and_op(in, out, t.type, target, at, step->op, win);
    } else if (step->verb == kCompareAndSwap) {
        MPI_Compare_and_swap(in, in + extent, out, t.type, target, at, win);
    } else if (step->verb == kPut) {
        request ? MPI_Rput(in, o.count, o.type, target, at, t.count, t.type, win, handle)
                : MPI_Put(in, o.count, o.type, target, at, t.count, t.type, win);
    } else if (step->verb == kGet) {
        request ? MPI_Rget(out, r.count, r.type, target, at, t.count, t.type, win, handle)
                : MPI_Get(out, r.count, r.type, target, at, t.count, t.type, win);
    } else if (step->verb == kAccumulate) {
        request ? MPI_Raccumulate(in, o.count, o.type, target, at, t.count, t.type, step->op, win,
                                  handle)
                : MPI_Accumulate(in, o.count, o.type, target, at, t.count, t.type, step->op, win);
    } else {
        request ? MPI_Rget_accumulate(in, o.count, o.type, out, r.count, r.type, target, at,
                                      t.count, t.type, step->op, win, handle)
                : MPI_Get_accumulate(in, o.count, o.type, out, r.count, r.type, target, at, t.count,
                                     t.type, step->op, win);
    }
    free_types(slot, step);  // while the operation may still need them
}

// The step must be complete at the origin, which may then do as it likes with the operand.
static void check_result(const Slot* slot, Step* step) {
    copy_buffer(step->result, step->out, slot->bytes);
    CHECK(same_elements(slot->basic, step->result, step->expected, slot->bytes),
          "verb %d on %d of %s fetched wrong data", step->verb, step->elements, slot->basic->name);
    poison(step->in, slot->bytes);
}

static void access_target(Slot* slots, int target, MPI_Aint start, Epoch epoch, MPI_Win win) {
    const bool passive = epoch >= kByLock;
    if (epoch == kByLock)
        MPI_Win_lock(pick(2) ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, target, 0, win);
    for (int index = 0; index < kSlots; ++index) {
        Slot* slot = &slots[index];
        for (Step* step = slot->steps; step < slot->steps + slot->step_count; ++step) {
            if (step->origin != job.rank) continue;
            issue(slot, step, target, start + (MPI_Aint)index * kSlotBytes, passive && pick(3) == 0,
                  win);
            const int ending = passive ? pick(20) : -1;
            const bool waits = ending >= 10 && step->request != MPI_REQUEST_NULL;
            if (ending == 0) MPI_Win_flush(target, win);
            if (ending == 1) MPI_Win_flush_local(target, win);
            if (ending == 2) MPI_Win_flush_all(win);
            if (ending == 3) MPI_Win_flush_local_all(win);
            if (waits) MPI_Wait(&step->request, MPI_STATUS_IGNORE);
            if (waits || (ending >= 0 && ending <= 3)) check_result(slot, step);
        }
    }
    if (epoch == kByLock) MPI_Win_unlock(target, win);
}

static void finish_slot(Slot* slot) {
    for (Step* step = slot->steps; step < slot->steps + slot->step_count; ++step) {
        MPI_Wait(&step->request, MPI_STATUS_IGNORE);
        if (step->origin == job.rank) {
            check_result(slot, step);
            free_buffer(step->in);
            free_buffer(step->out);
        }
        free_types(slot, step);
        void* owned[] = {step->at_origin.places, step->at_result.places, step->at_target.places,
                         step->operand,          step->result,           step->expected};
        for (int i = 0; i < COUNT_OF(owned); ++i) free(owned[i]);
    }
    free(slot->model);
}

static void run_round(const TestWindow* window, int round) {
    MPI_Win win = window->handle;
    Slot(*slots)[kSlots] = calloc(job.size, sizeof *slots);
    for (int target = 0; target < job.size; ++target) {
        for (int index = 0; index < kSlots; ++index) {
            plan_slot(&slots[target][index], key_of(job.seed + round, target, index),
                      target == job.rank ? window->memory + (size_t)index * kSlotBytes : NULL);
        }
    }
    state = key_of(job.seed, round, kSlots);
    const Epoch epoch = pick(kEpochCount);
    const int assertion = pick(3) == 0 ? MPI_MODE_NOCHECK : 0;
    state += job.rank;
    MPI_Group all;
    MPI_Win_get_group(win, &all);
    if (epoch == kByPost) MPI_Win_post(all, assertion, win);
    if (epoch >= kByLock || assertion) MPI_Barrier(MPI_COMM_WORLD);
    if (epoch == kByPost) MPI_Win_start(all, assertion, win);
    if (epoch == kByFence) MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    if (epoch == kByLockAll) MPI_Win_lock_all(assertion, win);
    for (int step = 0, first = pick(job.size); step < job.size; ++step) {
        const int target = (first + step) % job.size;
        access_target(slots[target], target, window->starts[target], epoch, win);
    }
    if (epoch == kByLockAll) MPI_Win_unlock_all(win);
    if (epoch >= kByLock) MPI_Barrier(MPI_COMM_WORLD);
    if (epoch == kByFence) MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    if (epoch == kByPost) MPI_Win_complete(win);
    for (int ended = epoch != kByPost; !ended;) MPI_Win_test(win, &ended);
    MPI_Group_free(&all);

    char* memory = open_view(window->memory, (size_t)kSlots * kSlotBytes);
    for (int index = 0; index < kSlots; ++index) {
        const Slot* slot = &slots[job.rank][index];
        CHECK(same_elements(slot->basic, memory + (size_t)index * kSlotBytes + slot->shift,
                            slot->model, slot->bytes),
              "round %d, epoch %d: slot %d of %s is wrong after verb %d", round, epoch, index,
              slot->basic->name, slot->steps[0].verb);
    }
    close_view(memory, NULL, 0);
    for (int index = 0; index < job.size * kSlots; ++index)
        finish_slot(&slots[index / kSlots][index % kSlots]);
    free(slots);
}

static void model(void) {
    const int rounds = by_effort(12, 50, 500);
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, (MPI_Aint)kSlots * kSlotBytes);
        for (int round = 0; round < rounds; ++round) run_round(&window, kind * rounds + round);
        close_test_window(&window);
    }
}

// Each pair of verbs on one word, with at most local completion between them. The window is left
// open, as Global Arrays leaves it.
static void pairs_in_order(void) {
    enum { kVerbs = kCompareAndSwap + 1 };
    const BasicType* basic = kBasicTypes;
    while (basic->type != MPI_INT64_T) ++basic;
    const int target = rank_after(1);
    state = job.seed;
    for (WindowKind kind = 0; kind < kWindowKindCount; ++kind) {
        TestWindow window = open_test_window(kind, 3 * sizeof(int64_t));
        int64_t words[3] = {0};
        MPI_Win_lock_all(MPI_MODE_NOCHECK, window.handle);
        for (int pair = 0; pair < 2 * kVerbs * kVerbs; ++pair) {
            Slot slot = {.basic = basic, .bytes = sizeof words};
            slot.model = memcpy(malloc(sizeof words), words, sizeof words);
            const Verb verbs[] = {pair % kVerbs, pair / kVerbs % kVerbs, kGet};
            const MPI_Op ops[kVerbs] = {MPI_REPLACE, MPI_NO_OP, MPI_SUM,
                                        MPI_SUM,     MPI_SUM,   MPI_REPLACE};
            for (int i = 0; i < COUNT_OF(verbs); ++i) {
                add_step(&slot, verbs[i], ops[verbs[i]], job.rank, 1);
                issue(&slot, &slot.steps[i], target, window.starts[target], pair >= kVerbs * kVerbs,
                      window.handle);
                MPI_Wait(&slot.steps[i].request, MPI_STATUS_IGNORE);
            }
            MPI_Win_flush_local(target, window.handle);
            memcpy(words, slot.model, sizeof words);
            finish_slot(&slot);
        }
        MPI_Win_unlock_all(window.handle);
        close_test_window(&window);
    }
}

const Test kWindowModelTests[] = {
    {"windows.model", model, 0},
    {"windows.pairs_in_order", pairs_in_order, 0},
    {0},
};
